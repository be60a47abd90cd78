"""The five published cases as data. Their published numbers are in references/published.toml."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bnlab import reference
from bnlab.reference import Array
from bnlab.zoo.data import data_path

# mode: (the function, what its results are called)
_MODES = {
    "inference": ("batch_norm", ("y",)),
    "train": ("batch_norm_train", ("y",)),
    "backward": ("batch_norm_backward", ("dx", "dscale", "dbias")),
}


@dataclass(frozen=True)
class PublishedCase:
    name: str
    mode: str
    arguments: Mapping[str, Array]
    """What the BN operator receives, in float64, named and ordered as in `bnlab.reference`."""
    eps: float = 1e-5
    model_input: Array | None = None
    """For a case that is also a model in `zoo.models`."""
    readout: Array | None = field(default=None, repr=False)
    """Weights of a linear layer between BN's output and the published value."""

    @property
    def title(self) -> str:
        return _published()[self.name]["title"]

    @property
    def source(self) -> str:
        return _published()[self.name]["source"]

    @property
    def published(self) -> dict[str, Array]:
        """Upstream's expected outputs, at full shape."""
        entry = _published()[self.name]
        return {name: np.resize(entry[name]["values"], a.shape) for name, a in self.exact().items()}

    @property
    def tolerances(self) -> dict[str, float]:
        """The absolute tolerance of each output. Infinite if upstream looks at no values."""
        return {name: _published()[self.name][name]["tolerance"] for name in _MODES[self.mode][1]}

    def exact(self) -> dict[str, Array]:
        """The published outputs, computed in float64."""
        return self.run(reference, self.arguments)

    def run(self, library: ModuleType, arguments: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """The published outputs, by `bnlab` or `bnlab.reference`."""
        if self.mode != "backward":
            options["eps"] = self.eps
        results = getattr(library, _MODES[self.mode][0])(*arguments.values(), **options)
        return self.observe(results if isinstance(results, tuple) else [results])

    def observe(self, results: Sequence[Any]) -> dict[str, Any]:
        """What upstream's test sees of the operator's results (y, ... or dx, dscale, dbias)."""
        seen = dict(zip(_MODES[self.mode][1], results, strict=False))
        return seen if self.readout is None else {"y": seen["y"] @ self.readout.T}


@cache
def _published() -> dict[str, Any]:
    return tomllib.loads(data_path("references/published.toml").read_text(encoding="utf-8"))


def _fixed(values: ArrayLike) -> Array:
    array = np.array(values, dtype=np.float64)
    array.flags.writeable = False
    return array


def _arguments(**values: ArrayLike) -> dict[str, Array]:
    return {name: _fixed(value) for name, value in values.items()}


_ONE_TO_EIGHT = _fixed(np.arange(1, 9).reshape(1, 2, 2, 2))
_ONE_TO_TWELVE = np.resize(np.arange(1, 13), (2, 3, 2, 2))

CASES = {
    case.name: case
    for case in (
        PublishedCase(
            "sofie_batchnorm2d",
            "inference",
            _arguments(x=_ONE_TO_EIGHT, scale=[1, 2], bias=[0, 0.5], mean=[0.5, 3], var=[1, 4]),
            model_input=_ONE_TO_EIGHT,
        ),
        PublishedCase(
            "marabou_linear_bn_linear",
            "inference",
            _arguments(x=[[2, 2, 2]], scale=[1, 0, 1], bias=[1, 2, 3], mean=[0, 0, 0], var=[1, 1, 1]),
            model_input=_fixed([[1, 1]]),
            readout=_fixed([[1, 1, 1]]),
        ),
        PublishedCase(
            "daphne_train_forward",
            "train",
            _arguments(x=np.resize(np.arange(-3, 6), (2, 3, 3, 3)), scale=[1, 1, 1], bias=[0, 0, 0]),
        ),
        PublishedCase(
            "daphne_backward",
            "backward",
            _arguments(
                dy=_ONE_TO_TWELVE,
                x=_ONE_TO_TWELVE,
                scale=[1, 1, 1],
                mean=[2.5, 6.5, 10.5],
                inv_std=np.full(3, 1 / np.sqrt(1.25 + 1e-5)),
            ),
        ),
        PublishedCase(
            "paddle_batch_1025",
            "inference",
            _arguments(
                x=np.ones((1025, 512, 1, 1)), **dict.fromkeys(("scale", "bias", "mean", "var"), np.ones(512))
            ),
        ),
    )
}
