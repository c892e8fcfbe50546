"""Walking to a piece of furniture, seen in the first person."""
