"""Models: messages in, a reply out."""

from worldloop.models.base import Model, Request, Sampling

__all__ = ["Model", "Request", "Sampling"]
