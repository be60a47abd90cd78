"""The cache of prepared calls. A call serves all arrays of one type, shape, strides, dtype and device."""

from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from bnlab.runtime.arrays import kind_of

MAX_PER_KEY = 16
T = TypeVar("T")


class CallCache(Generic[T]):
    """Keyed by `options` (whatever a call depends on besides its arrays) and the first array's shape.

    The arrays are then compared one by one, which costs less than hashing them all. Any but the first
    may be None. Equal options must come with equally many arrays.
    """

    def __init__(self, max_keys: int = 1024) -> None:
        self._max_keys = max_keys
        self._entries: dict[Hashable, list[tuple[list[Any], T]]] = {}

    def find(self, options: Hashable, arrays: Sequence[Any]) -> T | None:
        try:
            for patterns, call in self._entries[options, arrays[0].shape if arrays else None]:
                for i, cls, matches, shape, strides, dtype in patterns:
                    array = arrays[i]
                    if type(array) is not cls:
                        break
                    if matches is not None:
                        if not matches(array):
                            break
                    elif array is not None and (
                        (i and array.shape != shape)  # the first shape is in the key
                        or array.strides != strides
                        or (array.dtype is not dtype and array.dtype != dtype)  # `is` is much the faster
                    ):
                        break
                else:
                    return call
        except (AttributeError, KeyError, RuntimeError, TypeError):
            pass  # new arguments, or bad ones: preparing a call names the cause
        return None

    def add(self, options: Hashable, arrays: Sequence[Any], call: T) -> None:
        for oldest in list(self._entries)[: 1 - self._max_keys]:
            self._entries.pop(oldest, None)
        key = options, arrays[0].shape if arrays else None
        patterns = [(i, type(array), *_pattern(array)) for i, array in enumerate(arrays)]
        self._entries[key] = [(patterns, call), *self._entries.get(key, [])][:MAX_PER_KEY]

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)


def _pattern(array: Any) -> tuple[Any, ...]:
    """A predicate, or else a shape, strides and dtype: for NumPy, a call would cost as much as the test."""
    if array is None:
        return None, None, None, None
    if isinstance(array, np.ndarray):
        return None, array.shape, array.strides, array.dtype
    return kind_of(array).matcher(array), None, None, None
