"""Walking to a piece of furniture, seen in the first person."""

from worldloop.envs.navigation.env import Navigation

__all__ = ["Navigation"]
