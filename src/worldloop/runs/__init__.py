"""The run folder, its metrics and episodes, and the HTML report."""

__all__: list[str] = []
