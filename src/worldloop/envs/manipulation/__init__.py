"""A robot arm over a table, commanded by skills."""

from worldloop.envs.manipulation.env import Manipulation

__all__ = ["Manipulation"]
