"""How an agent reasons: reply formats, statements about the state, and their rewards."""

from worldloop.reasoning.grid_state import GridState

__all__ = ["GridState"]
