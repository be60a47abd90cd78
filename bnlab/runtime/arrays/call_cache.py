"""Prepared calls, found again by the arrays that they can take."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from bnlab.runtime.arrays import code, kind_of

Call = Callable[..., Any]
MAX_KEYS, MAX_OF_ONE_KEY = 1024, 16


class KnownCalls:
    """`options` is whatever a call depends on besides its arrays, of which all but the first may be None."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, list[tuple[Callable[..., bool], Call]]] = {}

    def find(self, options: Hashable, arrays: Sequence[Any]) -> Call | None:
        try:
            for matches, call in self._calls[options, arrays[0].shape]:
                if matches(*arrays):
                    return call
        except (AttributeError, KeyError, RuntimeError, TypeError):
            pass  # new arguments, or bad ones: preparing a call names the cause
        return None

    def add(self, options: Hashable, arrays: Sequence[Any], call: Call) -> None:
        if len(self._calls) >= MAX_KEYS:
            self.clear()
        key = options, arrays[0].shape
        self._calls[key] = [(_matcher(arrays), call), *self._calls.get(key, [])][:MAX_OF_ONE_KEY]

    def clear(self) -> None:
        self._calls.clear()


def _matcher(arrays: Sequence[Any]) -> Callable[..., bool]:
    """Tests whether other arrays are like these, at half the cost of hashing their signatures."""
    tests, names = [], {}
    for i, array in enumerate(arrays):
        if array is None:
            tests.append(f"a{i} is None")
            continue
        tests.append(f"type(a{i}) is type{i}")
        names[f"type{i}"] = type(array)
        for k, (test, value) in enumerate(kind_of(array).tests(array)):
            tests.append(test.format(a=f"a{i}", v=f"value{i}_{k}"))
            names[f"value{i}_{k}"] = value
    parameters = ", ".join(f"a{i}" for i in range(len(arrays)))
    return eval(code(f"lambda {parameters}: {' and '.join(tests)}", "eval"), names)
