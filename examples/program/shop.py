"""The shop's data, and the score of an answer."""

import random


def look_up(column: str, item: str) -> int:
    """Three different numbers for each item, which can only be had from the tools."""
    numbers = random.Random(item.strip().lower()).sample(range(10, 100), 3)
    return numbers[["price", "stock", "aisle"].index(column)]


def check(task: dict[str, str], output: str) -> float:
    return float(output.strip() == task["answer"])
