"""Held-out scores: rollouts with no trainer."""

from worldloop.evaluation.job import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
