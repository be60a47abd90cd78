"""Notebook 8's exercises: data, right answer and likely mistakes. Each one's text is in puzzles/."""

from types import SimpleNamespace as Arguments
from typing import Any

import numpy as np

from bnlab.course.exercise import Exercise, blank, once, uniform

_values = uniform(seed=1)


def _merged(
    a: Any, weight: float = 0.75, between: float = 1, count: int = 40
) -> tuple[np.ndarray, np.ndarray]:
    delta = a.means[1] - a.means[0]
    return a.means[0] + weight * delta, (a.m2s.sum(0) + between * delta**2 * a.na * a.nb / 40) / count


def _moved(a: Any, momentum: float, correction: float) -> np.ndarray:
    return a.running_var + momentum * (a.var * correction - a.running_var)


_UNBIASED = "That is the unbiased variance: divide by n, not by n - 1."

EXERCISES = [
    Exercise(
        "stage",
        1,
        24,
        Arguments(x=_values(6, 4), var=_values(4, low=0.01, high=0.1), y=blank(6, 4), C=4, eps=1e-3),
        ["y"],
        lambda a: a.x / np.sqrt(a.var + a.eps),
        {
            "eps is missing.": lambda a: a.x / np.sqrt(a.var),
            "x is multiplied by the root, not divided.": lambda a: a.x * np.sqrt(a.var + a.eps),
        },
        [once("var")],
        pictured=["var", "factor", "y"],
    ),
    Exercise(
        "tree",
        2,
        16,
        Arguments(x=_values(2, 16), mean=blank(2)),
        ["mean"],
        lambda a: a.x.mean(1),
        {
            "That is the sum: divide by 16.": lambda a: a.x.sum(1),
            "The last round is missing: the odd elements are left out.": lambda a: a.x[:, ::2].sum(1) / 16,
        },
        [
            once("x"),
            (
                lambda a: np.bincount(a.records["thread"][a.records["block"] == 0]).max() < 19,
                "The values are right, but one thread does all the adding: "
                "share each round among the threads.",
            ),
        ],
    ),
    Exercise(
        "shuffle",
        1,
        32,
        Arguments(x=_values(32), y=blank(32)),
        ["y"],
        lambda a: a.x - a.x.mean(),
        {
            "The sum is subtracted: divide it by 32.": lambda a: a.x - a.x.sum(),
            "Each half of the warp sums only itself: start at k = 16.": lambda a: (
                a.x - a.x.reshape(2, 16).sum(1).repeat(16) / 32
            ),
        },
        [
            once("x"),
            (
                lambda a: not a.total("bytes", space="shared"),
                "The values are right, but it uses shared memory.",
            ),
        ],
    ),
    Exercise(
        "welford",
        1,
        4,
        Arguments(x=_values(12, 4) + 1000, var=blank(4), N=12, C=4),
        ["var"],
        lambda a: a.x.var(0),
        {
            _UNBIASED: lambda a: a.x.var(0, ddof=1),
            "That is m2: divide it by N.": lambda a: a.x.var(0) * a.N,
            "That is the standard deviation.": lambda a: a.x.std(0),
        },
        [once("x")],
        rtol=2e-4,
        near="Digits were lost: E[x^2] - E[x]^2 cancels. Keep a running mean, and sum distances from it.",
    ),
    Exercise(
        "merge",
        1,
        4,
        Arguments(
            means=_values(2, 4),
            m2s=_values(2, 4, low=5, high=40),
            mean=blank(4),
            var=blank(4),
            na=10,
            nb=30,
            C=4,
        ),
        ["mean", "var"],
        _merged,
        {
            "The parts differ in size: weight their means by their counts.": lambda a: _merged(a, weight=0.5),
            "The distance between the two means adds variance too.": lambda a: _merged(a, between=0),
            _UNBIASED: lambda a: _merged(a, count=39),
        },
        pictured=["means", "m2s", "var"],
    ),
    Exercise(
        "split",
        3,
        32,
        Arguments(x=_values(90), total=np.zeros(1, np.float32), n=90),
        ["total"],
        lambda a: a.x.sum(),
        {"Every lane adds the whole block's sum: only one should.": lambda a: 32 * a.x.sum()},
        [
            once("x"),
            (
                lambda a: a.total("accesses", "total") == 3,
                "The sum is right, but use one atomicAdd in each block.",
            ),
        ],
    ),
    Exercise(
        "running",
        1,
        4,
        Arguments(var=_values(4, low=1), running_var=_values(4, low=1), count=6, momentum=0.1),
        ["running_var"],
        lambda a: _moved(a, 0.1, 6 / 5),
        {
            "That is ONNX's momentum, which weights the old value.": lambda a: _moved(a, 0.9, 6 / 5),
            "The variance is still biased. Multiply by count / (count - 1), and not in integers.": lambda a: (
                _moved(a, 0.1, 1)
            ),
            "That is ONNX's rule: momentum weights the old value, and the variance is biased.": lambda a: (
                _moved(a, 0.9, 1)
            ),
        },
    ),
]
