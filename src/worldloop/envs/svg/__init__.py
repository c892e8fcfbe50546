"""Redrawing a picture as SVG code."""
