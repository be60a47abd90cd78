"""Known mistakes in loops and reductions, which show only at some sizes."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from bnlab.verify.comparing.difference import by_channel
from bnlab.verify.diagnosis.faults.builders import fault
from bnlab.verify.diagnosis.formula import Fault, Formula

WIDTHS = (4, 2, 8, 16, 32, 64, 128, 256, 512, 1024)
LIMITS = (*WIDTHS[4:], 2048, 4096, 32768, 65535, 65536, 131070, 880801)


@cache
def sized(mode: str, tiles: tuple[int, ...] = ()) -> tuple[Fault, ...]:
    """Mistakes in loops and indices, which show only at some sizes. `tiles` are more widths to try."""
    widths = tuple(dict.fromkeys((*tiles, *WIDTHS)))
    found = []
    for k in (*widths, 2048, 4096, 65536):
        found.append(
            fault(
                f"the channel index wraps at {k}: channel c uses the parameters of c % {k}",
                "channel",
                lambda v, f, k=k: f.flat() // f.inner % f.C % k,
            )
        )
    for k in WIDTHS[:4]:
        text = f"each group of {k} channels uses the parameters of its first: they are not loaded per lane"
        found.append(fault(text, "channel", lambda v, f, k=k: f.flat() // f.inner % f.C // k * k))
    if mode == "train":
        found += _uncombined_sums(widths)
    return tuple(found) if mode == "inference" else (*_short_sums(widths), *found)


def _short_sums(widths: tuple[int, ...]) -> Iterator[Fault]:
    def only(text: str, keep: Any) -> Iterator[Fault]:
        def weights(v: Any, f: Formula) -> Any:
            return keep(f.position(), f)

        yield fault(f"the sums {text}", "weights", weights)
        yield Fault(f"the statistics {text}", {"weights": weights, "count": lambda v, f: weights(v, f).sum()})
        yield fault(f"the sums of squares or products {text}", "var weights", weights)

    yield from only("skip the last value of each channel", lambda p, f: p < f.n - 1)
    yield from only("skip the first value of each channel", lambda p, f: p > 0)
    yield from only("cover only the first sample", lambda p, f: p < f.inner)
    yield from only("cover only the last sample", lambda p, f: p >= f.n - f.inner)
    yield from only("skip the last sample", lambda p, f: p < f.n - f.inner)
    yield from only("skip the last value of each plane", lambda p, f: p % f.inner < f.inner - 1)
    yield from only("cover only every second value", lambda p, f: p % 2 == 0)
    yield from only(
        "drop the tail when the count is not a power of two", lambda p, f: p < 1 << f.n.bit_length() - 1
    )
    for k in (*reversed(LIMITS), *(k for k in widths if k not in WIDTHS + LIMITS)):
        yield from only(f"cover only the first {k} values of each channel", lambda p, f, k=k: p < k)
        yield from only(f"cover only the first {k} samples", lambda p, f, k=k: p < k * f.inner)
        yield from only(f"cover only the first {k} values of each plane", lambda p, f, k=k: p % f.inner < k)
    for k in widths:
        yield from only(
            f"drop the tail: the last (N*H*W) % {k} values of each channel",
            lambda p, f, k=k: p < f.n - f.n % k,
        )
        yield from only(
            f"drop the tail: the last (H*W) % {k} values of each plane",
            lambda p, f, k=k: p % f.inner < f.inner - f.inner % k,
        )
        yield from only(
            f"drop the tail: the last N % {k} samples", lambda p, f, k=k: p < (f.N - f.N % k) * f.inner
        )
        yield fault(
            f"the count is rounded up to a multiple of {k}: padding is counted",
            "count",
            lambda v, f, k=k: -(-v // k) * k,
        )
        yield from _unequal_chunks(k)
    for k in (32, 64, 128, 256, 512, 1024):
        yield from only(
            f"keep only the first warp's share of a block of {k} threads", lambda p, f, k=k: p % k < 32
        )
        yield from only(
            f"keep only half of each {k} values: a reduction step is missing",
            lambda p, f, k=k: p % k < k // 2,
        )
    for k in widths:
        yield fault(
            f"zeros that pad the count to a multiple of {k} enter the variance",
            "var",
            lambda v, f, k=k: v + f["mean"] ** 2 * (-f.n % k) / f.n,
        )
        for unit, size in (("values", lambda f, k=k: k), ("samples", lambda f, k=k: k * f.inner)):
            yield fault(
                f"the variances of chunks of {k} {unit} are merged without the spread between their means",
                "var centre",
                lambda v, f, size=size: _chunk_means(f["x"], f, size(f)),
            )


def _unequal_chunks(k: int) -> Iterator[Fault]:
    """A mean of means."""

    def weight(index: Any, size: int) -> Any:
        return size / -(-size // k) / np.minimum(k, size - index // k * k)

    units: dict[str, Any] = {
        "values": lambda v, f: weight(f.position(), f.n),
        "samples": lambda v, f: weight(f.position() // f.inner, f.N),
        "values of a plane": lambda v, f: weight(f.position() % f.inner, f.inner),
    }
    sums = {
        "weights": "",
        "mean weights": "in the mean, ",
        "var weights": "in the sums of squares or products, ",
    }
    for (unit, weights), (hook, where) in itertools.product(units.items(), sums.items()):
        text = f"{where}chunks of {k} {unit} are averaged with equal weight, though the last is shorter"
        yield fault(text, hook, weights)
    for unit, size in (("values", lambda f: k), ("samples", lambda f: k * f.inner)):
        yield Fault(
            f"the means and variances of chunks of {k} {unit} are simply averaged: that loses the spread "
            "between their means, and gives a shorter last chunk equal weight",
            {"weights": units[unit], "var centre": lambda v, f, size=size: _chunk_means(f["x"], f, size(f))},
        )


def _uncombined_sums(widths: tuple[int, ...]) -> Iterator[Fault]:
    """Partial sums are never combined: each chunk uses its own, and the first chunk's are returned."""

    def share(a: Any, f: Formula, block: int, width: int) -> Any:
        group = f.flat() // f.inner % f.C * block + f.position() % block // width
        return np.bincount(group.ravel(), a.ravel())[group] / f.n

    def first(v: Any, f: Formula) -> Any:
        return by_channel(v)[:, 0].reshape(1, f.C, *[1] * (v.ndim - 2))

    def apart(text: str, average: Any, *sizes: int) -> Fault:
        own = {
            "mean": lambda v, f: average(f["x"], f, *sizes),
            "var": lambda v, f: average(f["squares"], f, *sizes),
        }
        return Fault(text, {**own, **{f"returned {name}": first for name in ("mean", "var", "inv_std")}})

    for block, width in (*((k, 32) for k in WIDTHS[5:]), (32, 16), (32, 8)):
        why = "the warps of a block are never combined" if width == 32 else "a shuffle step is missing"
        yield apart(f"each group of {width} threads keeps its own partial sums: {why}", share, block, width)
    for k in widths:
        text = f"each chunk of {k} samples has its own statistics: the chunks are never combined"
        yield apart(text, lambda a, f, k: _chunk_means(a, f, k * f.inner), k)


@cache
def cut_short(mode: str) -> tuple[Fault, ...]:
    """Faults of a loop or a grid that stops at a fixed limit."""
    return tuple(fault for fault in sized(mode) if " cover only the first " in fault.text)


def _chunk_means(a: Any, f: Formula, size: int) -> Any:
    starts = np.arange(0, f.n, size)
    means = np.add.reduceat(by_channel(a), starts, axis=1) / np.minimum(size, f.n - starts)
    return means[f.flat() // f.inner % f.C, f.position() // size]
