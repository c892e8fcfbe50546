"""worldloop against TRL, on the same work. docs/performance.md has the method."""
