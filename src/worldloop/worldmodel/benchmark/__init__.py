"""Scores a world model on AgentWorldBench, or on a benchmark of the same form from one's own trajectories."""
