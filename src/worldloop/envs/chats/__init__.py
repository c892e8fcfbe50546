"""Chat files as an environment, for a supervised stage to imitate."""
