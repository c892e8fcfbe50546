"""The trainer."""

from worldloop.training.loop import train

__all__ = ["train"]
