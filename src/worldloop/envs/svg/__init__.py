"""Redrawing a picture as SVG code."""

from worldloop.envs.svg.env import Svg

__all__ = ["Svg"]
