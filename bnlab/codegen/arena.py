"""Places buffers in one block of memory. Those whose lives don't overlap may share their bytes."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

from bnlab.codegen.expr import Size, evaluate, maximum, named

_USUAL_SIZE = 32  # stands in for each dynamic size while the order is chosen
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Life:
    """From one step to another, both included."""

    name: str
    size: Size
    first: int
    last: int


def place(lives: Mapping[_Key, Life]) -> tuple[dict[_Key, Size], Size]:
    """Each offset and the total. A guess at the sizes picks what lies on what, which holds for any sizes."""
    rivals: dict[_Key, list[_Key]] = {key: [] for key in lives}
    alive: list[_Key] = []
    for key in sorted(lives, key=lambda key: lives[key].first):
        alive = [other for other in alive if lives[other].last >= lives[key].first]
        for other in alive:
            rivals[key].append(other)
            rivals[other].append(key)
        alive.append(key)

    # The largest go first, each into the lowest gap that it fits.
    usual: dict[str, int] = defaultdict(lambda: _USUAL_SIZE)
    guess = {key: max(evaluate(life.size, usual), 1) for key, life in lives.items()}
    starts: dict[_Key, int] = {}
    for key in sorted(lives, key=lambda key: -guess[key]):
        start = 0
        for other in sorted((each for each in rivals[key] if each in starts), key=starts.__getitem__):
            if starts[other] < start + guess[key]:
                start = max(start, starts[other] + guess[other])
        starts[key] = start

    offsets: dict[_Key, Size] = {}
    ends: dict[_Key, Size] = {}
    under: dict[_Key, set[_Key]] = {}

    def top_of(keys: list[_Key]) -> Size:
        covered = set().union(*map(under.__getitem__, keys))
        tops = list(dict.fromkeys(ends[key] for key in keys if key not in covered))
        while len(tops) > 1:  # in pairs, so that the expression stays shallow
            tops = [reduce(maximum, tops[i : i + 2]) for i in range(0, len(tops), 2)]
        return tops[0] if tops else 0

    for key in sorted(lives, key=starts.__getitem__):
        below = [other for other in rivals[key] if other in ends]
        offsets[key], under[key] = top_of(below), set(below)
        ends[key] = named(f"{lives[key].name}_end", offsets[key] + lives[key].size)
    return offsets, top_of(list(ends))
