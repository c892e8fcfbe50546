"""Held-out scores: rollouts with no trainer."""
