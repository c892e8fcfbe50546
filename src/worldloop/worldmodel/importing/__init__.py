"""Agent logs to trajectories: read records, recognise their format, merge rows into runs, scrub, write."""
