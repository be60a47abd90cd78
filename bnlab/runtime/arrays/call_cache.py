"""The cache of prepared calls. A call serves all arrays of one type, shape, strides, dtype and device."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from types import CodeType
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
        self._entries: dict[Hashable, list[tuple[Callable[..., bool], T]]] = {}

    def find(self, options: Hashable, arrays: Sequence[Any]) -> T | None:
        try:
            for matches, call in self._entries[options, arrays[0].shape if arrays else None]:
                if matches(*arrays):
                    return call
        except (AttributeError, KeyError, RuntimeError, TypeError):
            pass  # new arguments, or bad ones: preparing a call names the cause
        return None

    def add(self, options: Hashable, arrays: Sequence[Any], call: T) -> None:
        for oldest in list(self._entries)[: 1 - self._max_keys]:
            self._entries.pop(oldest, None)
        key = options, arrays[0].shape if arrays else None
        self._entries[key] = [(_matcher(arrays), call), *self._entries.get(key, [])][:MAX_PER_KEY]

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)


def _matcher(arrays: Sequence[Any]) -> Callable[..., bool]:
    """Tests whether other arrays are like these, in one expression: a loop adds a tenth to a small call."""
    tests, values = ["True"], dict[str, Any]()
    for i, array in enumerate(arrays):
        test, like = _test(array, shape_known=i == 0)  # the first shape is in the key
        tests.append(test.replace("#", str(i)))
        values |= {f"{name}{i}": value for name, value in {"type": type(array), **like}.items()}
    parameters = ", ".join(f"a{i}" for i in range(len(arrays)))
    return eval(bytecode(f"lambda {parameters}: {' and '.join(tests)}", "eval"), values)


def _test(array: Any, shape_known: bool) -> tuple[str, dict[str, Any]]:
    """Python that tests array number #, and the values that it names."""
    if array is None:
        return "a# is None", {}
    test = "type(a#) is type# and "
    if isinstance(array, np.ndarray):  # equal dtypes are nearly always one object, and `==` on them is slow
        test += "" if shape_known else "a#.shape == shape# and "
        test += "a#.strides == strides# and (a#.dtype is dtype# or a#.dtype == dtype#)"
        return test, {"shape": array.shape, "strides": array.strides, "dtype": array.dtype}
    if layout := getattr(array, "layout", None):  # a torch tensor
        test += "a#.layout is layout# and not a#.is_nested and "
    return test + "matches#(a#)", {"layout": layout, "matches": kind_of(array).matcher(array)}


@lru_cache(maxsize=512)
def bytecode(text: str, mode: str) -> CodeType:
    """Python that bnlab wrote for one kind of call. No user's text goes into it."""
    return compile(text, "<bnlab call>", mode)
