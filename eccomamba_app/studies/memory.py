"""A cache with a budget in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Memory(Generic[T]):
    """Forgets what was used longest ago. The newest item stays, however large."""

    def __init__(self, budget: int, most: int = 32) -> None:
        self._budget, self._most = budget, most
        self._items: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: Hashable, item: T, size: int) -> None:
        with self._lock:
            self._items[key] = (item, size)
            self._items.move_to_end(key)
            while len(self._items) > 1 and (
                len(self._items) > self._most or sum(size for _, size in self._items.values()) > self._budget
            ):
                self._items.popitem(last=False)

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._items.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
