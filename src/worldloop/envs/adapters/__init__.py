"""Environments that were written for other frameworks."""
