"""Measurements of the five visual tasks. Run each as `python -m benchmarks suite.NAME`."""
