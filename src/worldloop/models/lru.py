"""A cache that is bounded by the total size of its values."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LRU(Generic[Value]):
    def __init__(self, capacity: int, size: Callable[[Value], int]) -> None:
        self._capacity, self._size = capacity, size
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._used = 0

    def get(self, key: Hashable) -> Value | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: Hashable, value: Value) -> None:
        if key not in self._values:
            self._values[key] = value
            self._used += self._size(value)
        while self._used > self._capacity:
            self._used -= self._size(self._values.popitem(last=False)[1])
