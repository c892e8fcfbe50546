"""The `program` environment: a user's own agent, which calls the model over HTTP."""
