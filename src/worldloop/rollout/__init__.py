"""Plays episodes concurrently, and scores them."""

from worldloop.rollout.scores import Scores

__all__ = ["Scores"]
