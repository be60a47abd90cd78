"""Notebook 6's exercises: data, right answer and likely mistakes. Each one's text is in puzzles/."""

from types import SimpleNamespace as Arguments
from typing import Any

import numpy as np

from bnlab.course.exercise import Exercise, Rule, blank, once, uniform

_values = uniform(seed=0)


def _centring(
    name: str, grid: int, block: int, shape: tuple[int, ...], *rules: Rule, **sizes: int
) -> Exercise:
    arguments = Arguments(x=_values(*shape), y=blank(*shape), mean=1.5, **sizes)
    mistakes = {
        "The mean is added, not subtracted.": lambda a: a.x + a.mean,
        "The mean is not subtracted.": lambda a: a.x,
    }
    return Exercise(
        name, grid, block, arguments, ["y"], lambda a: a.x - a.mean, mistakes, [*rules, once("x")]
    )


def _normalised(a: Any, channel: Any = None, root: Any = None) -> np.ndarray:
    c = np.arange(a.x.size) // a.HW % a.C if channel is None else channel
    root = np.sqrt(a.var + a.eps) if root is None else root
    return (a.x.ravel() - a.mean[c]) / root[c] * a.scale[c] + a.bias[c]


_COALESCED: Rule = (
    lambda a: a.coalescing == 1,
    "The values are right, but the accesses are not coalesced: threadIdx.x must step along memory.",
)
_ALL_READ: Rule = (
    lambda a: len(set(a.records["thread"][a.records["kind"] == 0])) == a.block[0],
    "The values are right, but some threads read nothing: share the work among all of them.",
)

EXERCISES = [
    _centring("centre", 1, 8, (8,)),
    _centring("guard", 3, 8, (21,), n=21),
    Exercise(
        "channels",
        2,
        16,
        Arguments(
            x=_values(2, 3, 5),
            scale=_values(3),
            bias=_values(3),
            mean=_values(3),
            var=_values(3, low=0.01, high=0.1),
            y=blank(2, 3, 5),
            N=2,
            C=3,
            HW=5,
            eps=1e-3,
        ),
        ["y"],
        _normalised,
        {
            "i % C is the channel when channels come last. Here a channel runs for HW elements.": lambda a: (
                _normalised(a, channel=np.arange(30) % a.C)
            ),
            "That is the sample's number, not the channel's.": lambda a: _normalised(
                a, channel=np.arange(30) // 15
            ),
            "eps is missing.": lambda a: _normalised(a, root=np.sqrt(a.var)),
            "eps belongs inside the square root.": lambda a: _normalised(a, root=np.sqrt(a.var) + a.eps),
            "The square root is missing.": lambda a: _normalised(a, root=a.var + a.eps),
        },
        pictured=["x", "mean", "y"],
    ),
    Exercise(
        "columns",
        1,
        (8, 8),
        Arguments(x=_values(8, 8), mean=_values(8), y=blank(8, 8), C=8),
        ["y"],
        lambda a: a.x - a.mean,
        {"The mean is indexed by the sample, not by the channel.": lambda a: a.x - a.mean[:, None]},
        [_COALESCED],
    ),
    _centring("stride", 2, 16, (2, 56), _COALESCED, _ALL_READ, size=56),
    _centring(
        "vectors",
        1,
        8,
        (27,),
        (
            lambda a: int((a.records["bytes"] == 16).sum()) == 12,
            "The values are right, but not every whole group of four is read and written as one float4.",
        ),
        n=27,
    ),
    Exercise(
        "fuse",
        1,
        16,
        Arguments(x=_values(16), residual=_values(16, high=3), y=blank(16), mean=1.5, s=0.8),
        ["y"],
        lambda a: np.maximum((a.x - a.mean) * a.s + a.residual, 0),
        {
            "The ReLU comes after the residual is added, not before.": lambda a: (
                np.maximum((a.x - a.mean) * a.s, 0) + a.residual
            ),
            "The ReLU is missing.": lambda a: (a.x - a.mean) * a.s + a.residual,
            "The residual is missing.": lambda a: np.maximum((a.x - a.mean) * a.s, 0),
        },
        [
            once("x"),
            once("residual"),
            (
                lambda a: a.total("accesses", "y") == 16,
                "y is used as scratch space: keep the value in a variable.",
            ),
        ],
    ),
]
