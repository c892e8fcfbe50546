"""The run folder, its metrics and episodes, and the HTML report."""
