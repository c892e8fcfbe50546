"""A robot arm over a table, commanded by skills."""
