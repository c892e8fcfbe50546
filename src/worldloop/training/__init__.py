"""The trainer."""

from worldloop.training.launch import train
from worldloop.training.sweeps import sweep

__all__ = ["sweep", "train"]
