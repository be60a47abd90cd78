"""Kernels of our own that fail, or don't, the way cuDNN 5.1 did. They are models: cuDNN's code is closed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from bnlab import reference
from bnlab.errors import KernelError
from bnlab.kernel import Kernel
from bnlab.peers import cudnn_limits
from bnlab.peers.cudnn_api import SUCCESS, Library

SOURCE = Path(__file__).with_suffix(".cu").read_text()
BATCHES = (32, 1024, 1025, 65535, 65536)
TOLERANCE = 1e-5
THREADS = 256
MOST_THREADS, MOST_GRID_Y = 1024, 65535

# kernel: (batch, values in a sample) -> grid, block
GEOMETRY: dict[str, Callable[[int, int], tuple[tuple[int, ...], int]]] = {
    "batch_on_threads": lambda batch, size: ((size,), batch),
    "batch_on_grid_y": lambda batch, size: ((1, batch), THREADS),
    "block_per_sample": lambda batch, size: ((batch,), THREADS),
}


@dataclass(frozen=True)
class Trial:
    """`problem` is the refusal or the wrong value, and None for a pass."""

    design: str
    batch: int
    problem: str | None
    should_pass: bool

    @property
    def passed(self) -> bool:
        return self.problem is None


def random_arguments(shape: Sequence[int]) -> list[np.ndarray]:
    """x, scale, bias, mean and var in float32, all different, so that no mix-up goes unseen."""
    rng = np.random.default_rng(1025)
    return [rng.standard_normal(shape, np.float32), *rng.uniform(0.5, 1.5, (4, shape[1])).astype(np.float32)]


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(SOURCE, name)


def launch(name: str, backend: str, x: np.ndarray, y: np.ndarray, *parameters: np.ndarray) -> None:
    batch, channels, inner = len(x), x.shape[1], math.prod(x.shape[2:])
    grid, block = GEOMETRY[name](batch, channels * inner)
    _kernel(name).launch(grid, block, x, y, *parameters, 1e-5, channels, inner, backend=backend)


def paddle_dispatch(library: Library | None, backend: str, x: np.ndarray, *rest: np.ndarray) -> None:
    """cuDNN up to a batch of 1024, and our kernel above. With no cuDNN, a model of its limit stands in."""
    if len(x) > MOST_THREADS:
        launch("block_per_sample", backend, x, *rest)
    elif library is None:
        launch("batch_on_threads", backend, x, *rest)
    elif (status := cudnn_limits.forward_inference(library, x, *rest)) != SUCCESS:
        raise KernelError(f"cuDNN returned {status}.")


def trials(backend: str, library: Library | None = None, batches: Sequence[int] = BATCHES) -> list[Trial]:
    """Launch each design at each batch, on random data of shape (batch, 3, 2, 1)."""
    dispatch = f"Paddle's dispatch, {'cuDNN' if library else 'a stand-in'} to 1024"
    designs = {
        "batch on threads": (partial(launch, "batch_on_threads", backend), MOST_THREADS),
        "batch on grid.y": (partial(launch, "batch_on_grid_y", backend), MOST_GRID_Y),
        "block per sample on grid.x": (partial(launch, "block_per_sample", backend), math.inf),
        dispatch: (partial(paddle_dispatch, library, backend), math.inf),
    }
    return [
        Trial(design, batch, _problem(run, batch), batch <= limit)
        for design, (run, limit) in designs.items()
        for batch in batches
    ]


def _problem(run: Callable[..., None], batch: int) -> str | None:
    x, *parameters = random_arguments((batch, 3, 2, 1))
    y = np.full_like(x, np.nan)
    try:
        run(x, y, *parameters)
    except KernelError as error:
        return str(error)
    gap = np.abs(y - reference.batch_norm(x, *parameters)).max()
    return None if gap <= TOLERANCE else f"The launch ran, and is off by {gap:.3g}."
