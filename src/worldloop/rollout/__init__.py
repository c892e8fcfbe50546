"""Plays episodes concurrently, and scores them."""
