"""Recipes: their settings, how they are read, and the built-in ones."""

from worldloop.recipes.loading import load_recipe
from worldloop.recipes.schema import Recipe

__all__ = ["Recipe", "load_recipe"]
