"""Recipes: their settings, how they are read, and the built-in ones."""
