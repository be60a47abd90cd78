"""Finds the simplest condition that separates failing cases from passing ones, such as "N > 1024"."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bnlab.verify.cases import Case
from bnlab.verify.suite import data
from bnlab.verify.suite.layouts import LAYOUTS

Test = Callable[..., bool]  # of a Case

SIZES: dict[str, Callable[[Case], int]] = {
    "N": lambda c: c.shape[0],
    "C": lambda c: c.shape[1],
    "H*W": lambda c: math.prod(c.shape[2:]),
    "N*H*W": lambda c: c.count,
    "N*C*H*W": lambda c: c.size,
    "N*C": lambda c: math.prod(c.shape[:2]),
    "C*H*W": lambda c: math.prod(c.shape[1:]),
    "W": lambda c: c.shape[-1] if len(c.shape) > 2 else 1,
    "H": lambda c: c.shape[-2] if len(c.shape) > 3 else 1,
}
_RIVALS = 60
_MEANINGS = {
    "N": "the batch size",
    "C": "the number of channels",
    "H*W": "the spatial size",
    "N*H*W": "the count of values in a channel",
    "N*C*H*W": "the total number of elements",
}


@dataclass(frozen=True)
class Predicate:
    """`only`: no case outside it failed. `exact`: no case inside it passed.

    `rivals` fit the cases as well or nearly so, and new cases must decide between them.
    """

    text: str
    holds: Test = field(compare=False)
    only: bool = False
    exact: bool = False
    clauses: int = 1
    rivals: tuple["Predicate", ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return f"{'only ' * self.only}for {self.text}"


def find_predicate(example: Case, failing: Sequence[Case], passing: Sequence[Case]) -> Predicate | None:
    """A condition, or two, that holds for the example, for most failures and for few passes."""
    if not passing:
        return None
    rules = [Predicate(text, test) for text, test in _conditions(example, failing, passing) if test(example)]
    covers = np.array([[rule.holds(case) for case in (*failing, *passing)] for rule in rules], float)
    # Entry i, j is for rules i and j together, so the diagonal has each alone.
    hits, misses = (part @ part.T for part in np.split(covers, [len(failing)], axis=1))
    alone = np.eye(len(rules), dtype=bool)
    scores = hits - 1.5 * misses + 2 * (hits == len(failing)) - (3 + 0.03 * len(failing)) * (2 - alone)
    # Small errors hide in long sums, which would look like an upper limit.
    pairable = np.array([" < " not in rule.text for rule in rules])
    scores[~(alone | np.triu(np.outer(pairable, pairable)))] = -np.inf

    def predicate(i: Any, j: Any) -> Predicate:
        text = " and ".join(rules[k].text for k in sorted({i, j}))
        for meaning in (f" ({words})" for words in _MEANINGS.values()):
            text = text.replace(meaning, "", max(text.count(meaning) - 1, 0))
        only = bool(hits[i, j] == len(failing))
        return Predicate(
            text,
            lambda case: rules[i].holds(case) and rules[j].holds(case),
            only,
            not misses[i, j],
            len({i, j}),
        )

    best, *others = (divmod(k, len(rules)) for k in np.argsort(-scores, axis=None, kind="stable")[:_RIVALS])
    if misses[best] > min(hits[best], len(passing)) / 4 or hits[best] < max(
        min(2, len(failing)), len(failing) / 5
    ):
        return None
    rivals = (predicate(*pair) for pair in others if scores[pair] >= scores[best] - 6)
    return replace(predicate(*best), rivals=tuple(rivals))


def _conditions(
    example: Case, failing: Sequence[Case], passing: Sequence[Case]
) -> Iterator[tuple[str, Test]]:
    e, rank = example, len(example.shape)
    yield "an empty batch (N = 0)", lambda c: not c.size
    yield "a count of one value per channel (N*H*W = 1)", lambda c: c.count == 1
    yield f"a missing {' and '.join(e.absent)} (affine=False)", lambda c: bool(c.absent)
    if e.data == "periodic":
        yield data.KINDS[e.data], lambda c: c.data == "periodic"
    yield "spatial=0 (a parameter for each element of a sample, opsets up to 8)", lambda c: not c.spatial
    opsets = sorted({case.opset for case in failing if case.opset and case.spatial})
    yield f"opset{'s' * (len(opsets) > 1)} {', '.join(map(str, opsets))}", lambda c: c.opset in opsets
    yield f"dtype {e.dtype}", lambda c: c.dtype == e.dtype
    yield "the 16-bit dtypes", lambda c: "16" in c.dtype
    yield "x and dy in different layouts (memory formats)", lambda c: c.dy_layout is not None
    yield f"a layout that is {LAYOUTS[e.layout]}", lambda c: c.layout == e.layout
    yield "a layout that is not contiguous", lambda c: c.layout in ("channels_last", "sliced")
    yield (
        "x or dy in a layout that is not contiguous",
        lambda c: bool({c.layout, c.dy_layout} & {"channels_last", "sliced"}),
    )
    yield f"rank {rank}", lambda c: len(c.shape) == rank
    for other in range(2, 7):
        yield (
            f"ranks other than {other}",
            lambda c, r=other: len(c.shape) != r,
        )
        yield f"rank above {other}", lambda c, r=other: len(c.shape) > r
        yield f"rank below {other}", lambda c, r=other: len(c.shape) < r
    for name, get in SIZES.items():
        yield from _size_conditions(name, get, example, failing, passing)
    height, width = SIZES["H"], SIZES["W"]
    yield "planes that are not square (H != W)", lambda c: height(c) != width(c)
    yield "square planes (H = W)", lambda c: height(c) == width(c) > 1
    yield "C equal to the last axis (C = W)", lambda c: c.shape[1] == width(c)
    yield "N equal to C", lambda c: c.shape[0] == c.shape[1]
    yield from _magnitude_conditions(failing)
    if e.data not in ("plain", "exact", *data.STRETCHED):
        yield data.KINDS[e.data], lambda c: data.KINDS[c.data] == data.KINDS[e.data]
    yield (
        "a small or zero variance, where eps matters",
        lambda c: c.data in ("small variance", "tiny variance", "zero variance"),
    )
    yield "a negative or zero scale", lambda c: c.data in ("negative scale", "zero scale")
    yield "data that holds exact zeros", lambda c: c.data in ("sparse", "exact")
    for option, usual in (("eps", 1e-5), ("momentum", 0.1)):
        value = getattr(e, option)
        yield f"{option} = {value:g}", lambda c, o=option, v=value: getattr(c, o) == v
        yield f"{option} other than {usual:g}", lambda c, o=option, v=usual: getattr(c, o) != v
        yield f"{option} below {usual:g}", lambda c, o=option, v=usual: getattr(c, o) < v
        yield f"{option} above {usual:g}", lambda c, o=option, v=usual: getattr(c, o) > v


def _magnitude_conditions(failing: Sequence[Case]) -> Iterator[tuple[str, Test]]:
    for kind, words in data.STRETCHED.items():

        def extent(case: Case, kind: str = kind) -> tuple[float, float]:
            return data.extent(kind, case.data, case.magnitude)

        # Values may fail at either end, or at both.
        lows, highs = zip(*map(extent, failing), strict=True)
        large = min((high for high in highs if high >= 1e3), default=None)
        small = max((low for low in lows if 0 < low <= 1e-3), default=None)
        up = math.floor(math.log10(large) + 1e-9) if large else math.inf
        down = math.ceil(math.log10(small) - 1e-9) if small else -math.inf

        def above(case: Case, extent: Any = extent, power: float = up) -> bool:
            return extent(case)[1] > 0.5 * 10.0**power

        def below(case: Case, extent: Any = extent, power: float = down) -> bool:
            return 0 < extent(case)[0] < 2 * 10.0**power

        if large:
            yield f"large magnitudes, with {words} about 1e{up} or more", above
        if small:
            yield f"small magnitudes, with {words} about 1e{down} or less", below
        if large and small:
            text = f"extreme magnitudes, with {words} about 1e{up} or more, or 1e{down} or less"
            yield text, lambda c, above=above, below=below: above(c) or below(c)


def _size_conditions(
    name: str, get: Callable[[Case], int], example: Case, failing: Sequence[Case], passing: Sequence[Case]
) -> Iterator[tuple[str, Test]]:
    meaning = f" ({_MEANINGS[name]})" if name in _MEANINGS else ""
    value, passed = get(example), {get(case) for case in passing}
    if all(get(case) == value for case in failing) and value < max(passed):
        yield f"{name} = {value}{meaning}", lambda c: get(c) == value
    for least in sorted({value, min(map(get, failing))}):
        limit = _roundest(max((v for v in passed if v < least), default=least - 1), least - 1)
        if limit < 8 and name in ("N*C*H*W", "N*C", "C*H*W"):  # tiny cases often pass by chance
            continue
        also = f", that is from {limit + 1} on" if limit > 30 and limit & (limit + 1) == 0 else ""
        yield f"{name} > {limit}{meaning}{also}", lambda c, limit=limit: get(c) > limit
    above = max(map(get, failing)) + 1
    yield f"{name} < {above}{meaning}", lambda c: get(c) < above
    # The first size to fail is often a tile's width plus one.
    for k in dict.fromkeys((2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 3, max(value - 1, 2))):
        yield f"{name} % {k} != 0{meaning}", lambda c, k=k: get(c) % k != 0
        yield f"{name} % {k} == 0{meaning}", lambda c, k=k: get(c) % k == 0
    yield f"{name} not a power of two{meaning}", lambda c: get(c) & (get(c) - 1) != 0


def _roundest(low: int, high: int) -> int:
    """The number in [low, high] that a programmer would most likely have written."""
    steps = (1 << max(high.bit_length() - 1, 0), 100_000, 10_000, 1024, 1000, 256, 100, 32, 1)
    return next(high // step * step for step in steps if high // step * step >= low)
