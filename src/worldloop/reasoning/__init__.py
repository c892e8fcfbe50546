"""How an agent reasons: reply formats, statements about the state, and their rewards."""
