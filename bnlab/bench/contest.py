"""What a case is made of: the right answer, and the calls that compete to give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from bnlab import peers
from bnlab.bench.cases import BenchCase
from bnlab.runtime.arrays import from_numpy

# A partial, so that the GPU timer can swap the tensors in it for copies.
TimedCall = partial[Any]
_CHUNK = 2**20


class UnsupportedError(Exception):
    """The peer does not offer this case."""


@dataclass
class Contest:
    """`entries` maps a contender to a function that sets up its call.

    The results from index `gradients_from` on have passed back through ReLUs, and are compared in norm.
    `burst` is the seconds of calls in a sample, if not the usual. `fresh` maps a contender to a function that
    measures it in a new process.
    """

    expected: Callable[[], Sequence[torch.Tensor]]
    entries: dict[str, Callable[[], TimedCall]]
    strategy: Callable[[], str | None] = lambda: None
    gradients_from: int | None = None
    burst: float | None = None
    fresh: dict[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)


def random_tensor(case: BenchCase, device: str, generator: torch.Generator) -> torch.Tensor:
    """Standard normal values in the case's dtype and layout."""
    n, channels, *inner = case.shape
    last = case.layout == "nhwc"
    values = torch.randn((n, *inner, channels) if last else case.shape, generator=generator, device=device)
    values = values.to(getattr(torch, case.dtype))
    return values.movedim(-1, 1) if last else values


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Past its recompile limit Dynamo runs eagerly: the reset avoids it, `fullgraph` makes it an error."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def engine(name: str, model: Any, feeds: dict[str, np.ndarray]) -> TimedCall:
    return partial(peers.session(name, model, threads=torch.get_num_threads()), feeds)


def tensors(result: Any) -> list[torch.Tensor]:
    results = result if isinstance(result, tuple | list) else [result]
    return [from_numpy(r, "torch") if isinstance(r, np.ndarray) else r for r in results]


def worst_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """Over every element of every expected result, relative to that result's largest value. NaN stays NaN."""
    errors = []
    for got, want in zip(actual[: len(expected)], expected, strict=True):
        if got.shape != want.shape:
            raise ValueError(f"a result has shape {tuple(got.shape)}, not {tuple(want.shape)}")
        # On the CPU, subtract in chunks that fit in cache: it is much faster than one large temporary.
        rows = len(want) if want.is_cuda else max(1, _CHUNK // want[0].numel())
        gaps = [(g - w).abs_().amax() for g, w in zip(got.split(rows), want.split(rows), strict=True)]
        errors.append(torch.stack(gaps).max() / torch.maximum(want.amax(), -want.amin()).clamp(min=1))
    return torch.stack(errors).max().item()


def worst_norm_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The largest relative L2 error of a result. NaN stays NaN."""
    errors = [(got - want).norm() / want.norm() for got, want in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()
