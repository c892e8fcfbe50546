"""Takes keys, and personal data on request, out of a trajectory."""
