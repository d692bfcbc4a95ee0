"""A bounded memory of results that are costly to work out again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class _Item(Generic[T]):
    making: threading.Lock = field(default_factory=threading.Lock)
    value: T | None = None


class Recent(Generic[T]):
    """Like functools.lru_cache, for results whose key is a digest and not the arguments.

    While one result is worked out, only those who ask for the same key wait.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._items: OrderedDict[Hashable, _Item[T]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            item = self._items.setdefault(key, _Item())
            self._items.move_to_end(key)
            if len(self._items) > self._size:
                self._items.popitem(last=False)
        with item.making:
            if item.value is None:
                item.value = make()
            return item.value
