"""What one BN step has to do, whatever the target and the schedule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from bnlab.codegen import render
from bnlab.codegen.activations import Activation
from bnlab.codegen.expr import Size
from bnlab.codegen.program import Argument, Buffer, Function, Launch, Real
from bnlab.dtypes import C_NAMES, FLOAT64, SHORT_NAMES, DType, compute_type

Pass = Literal["inference", "train", "backward", "backward_eval"]

_STATISTICS = ("mean", "var", "inv_std")
_READ_PER_CHANNEL = ("scale", "bias", "running_mean", "running_var", "mean_dscale", "mean_dbias")
_WRITTEN_PER_CHANNEL = ("new_mean", "new_var", "dscale", "dbias")


class Shape(NamedTuple):
    outer: Size
    channels: Size
    inner: Size


@dataclass(frozen=True)
class Running:
    """new = (1 - weight) * old + weight * batch, where the batch's variance divides by n - `correction`.

    A new buffer may be the old one, or None if it isn't wanted.
    """

    mean: Buffer
    var: Buffer
    new_mean: Buffer | None
    new_var: Buffer | None
    weight: float | Real
    correction: float | Real = 0.0


@dataclass(frozen=True)
class Variant:
    """All that a kernel's text depends on besides its schedule. Templates see it as `job`."""

    kind: Pass
    dtype: DType
    names: frozenset[str]
    activation: Activation | None
    may_be_extreme: bool

    @property
    def name(self) -> str:
        return f"BN {self.kind.replace('_', ' ')}"

    @property
    def title(self) -> str:
        """The name, and what is fused into it. Kernels that only sum leave it out, to be shared."""
        fused = ["add"] * self.has("residual") + ([self.activation.name] if self.activation else [])
        return " + ".join([self.name, *fused])

    @property
    def forward(self) -> bool:
        return self.kind in ("inference", "train")

    @property
    def below_float64(self) -> bool:
        """Whether double has more range and digits than the working type."""
        return self.dtype != FLOAT64

    @property
    def shift_per_part(self) -> bool:
        """Whether each part's sums are about a shift of its own."""
        return self.kind == "train" and not self.below_float64

    @property
    def total_fields(self) -> tuple[str, ...]:
        """The doubles that a part of a channel is reduced to."""
        return ("first", "second", "count", "shift") if self.shift_per_part else ("first", "second")

    @property
    def given_terms(self) -> tuple[str, ...]:
        """What a channel's line is made from, besides the two terms that any sums give."""
        if not self.needs_sums:
            return self.per_channel
        return self.present("scale", "bias") if self.forward else self.present("mean", "inv_std", "scale")

    @property
    def finish_reads(self) -> tuple[str, ...]:
        """The tensors that merging the parts needs: x for its shift, and all that float64 may sum again."""
        return ("x",) if self.below_float64 else self.summed

    def has(self, name: str) -> bool:
        return name in self.names

    def present(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.names)

    @property
    def summed(self) -> tuple[str, ...]:
        """The tensors that the sums are taken from."""
        return ("x",) if self.forward else self.present("x", "dy", "y")

    @property
    def reads(self) -> tuple[str, ...]:
        """The tensors that the result is computed from."""
        if self.forward:
            return self.present("x", "residual")
        return self.summed if self.kind == "backward" else self.present("dy", "y")

    @property
    def writes(self) -> tuple[str, ...]:
        return self.present("y") if self.forward else self.present("dx", "dresidual")

    @property
    def needs_sums(self) -> bool:
        return self.kind == "train" or self.has("dscale")

    @property
    def per_channel(self) -> tuple[str, ...]:
        scalars = ("eps", "weight", "correction")
        return self.present(*_STATISTICS, *_READ_PER_CHANNEL, *_WRITTEN_PER_CHANNEL, *scalars)

    def writes_to(self, name: str) -> bool:
        written = name in self.writes or name in _WRITTEN_PER_CHANNEL
        return written or (self.kind == "train" and name in _STATISTICS)


@dataclass(frozen=True)
class Job:
    """`values` maps the names that the templates use to buffers and scalars.

    `may_be_extreme` is False if every channel is known ahead to need no slow path (see extremes.h).
    """

    kind: Pass
    shape: Shape
    values: Mapping[str, Argument]
    activation: Activation | None = None
    may_be_extreme: bool = True

    @classmethod
    def of(
        cls,
        kind: Pass,
        shape: Shape,
        buffers: Mapping[str, Buffer | None],
        *,
        eps: float | Real | None = None,
        activation: Activation | None = None,
        running: Running | None = None,
    ) -> Job:
        values: dict[str, Argument | None] = {**buffers, "eps": eps}
        if running:
            values.update(running_mean=running.mean, running_var=running.var)
            values.update(new_mean=running.new_mean, new_var=running.new_var)
            values.update(weight=running.weight, correction=running.correction)
        outer, channels, inner = shape
        if channels == 1:
            outer, inner = 1, outer * inner
        present = {name: value for name, value in values.items() if value is not None}
        return cls(kind, Shape(outer, channels, inner), present, activation)

    @property
    def variant(self) -> Variant:
        x = self.values["x"]
        assert isinstance(x, Buffer)
        return Variant(self.kind, x.dtype, frozenset(self.values), self.activation, self.may_be_extreme)

    def reading_masked_gradient(self) -> Job:
        """The rest of a backward job, once dresidual is written. It is dy through the ReLU, so y can go."""
        values = {name: value for name, value in self.values.items() if name not in ("y", "dresidual")}
        return replace(self, values={**values, "dy": self.values["dresidual"]}, activation=None)

    def launch(
        self,
        template: str,
        label: str,
        names: tuple[str, ...],
        extra: Mapping[str, Argument],
        geometry: tuple[Any, ...],
        **options: Any,
    ) -> Launch:
        """A launch of `template`, whose parameters are the job's values `names`, then `extra`.

        `geometry` is the grid and, for CUDA, the block and the bytes of shared memory.
        """
        variant = self.variant
        arguments = {**{name: self.values[name] for name in names}, **extra}
        parameters = tuple(
            _declare(name, value, name in extra or variant.writes_to(name))
            for name, value in arguments.items()
        )
        function = _function(template, label, variant, parameters, tuple(options.items()))
        return Launch(function, tuple(arguments.values()), *geometry)


def _declare(name: str, value: Argument, written: bool) -> str:
    if isinstance(value, Buffer):
        return f"{'' if written else 'const '}{C_NAMES[value.dtype]}* {name}"
    return f"{'double' if isinstance(value, float | Real) else 'long long'} {name}"


@lru_cache(maxsize=1024)
def _function(
    template: str, label: str, job: Variant, parameters: tuple[str, ...], options: tuple[tuple[str, Any], ...]
) -> Function:
    headers = [*(["pack.h"] if template.endswith(".cu") else ["vector.h", "pairs.h"]), "formulas.h"]
    headers += ["batchnorm/extremes.h", f"batchnorm/{'forward' if job.forward else 'backward'}.h"]
    if job.needs_sums:
        sums = f"batchnorm/{'moments' if job.forward else 'gradients'}"
        headers += ["training.h", f"{sums}.h", *([] if job.below_float64 else ["sums.h", f"{sums}_f64.h"])]
    if job.needs_sums and template.endswith(".cu"):
        headers += ["reduce.h", "hints.h"]
    types = {name: c_type.rstrip("*") for c_type, name in (each.rsplit(" ", 1) for each in parameters)}
    context = {"job": job, "parameters": parameters, "types": types, "headers": headers, **dict(options)}
    context.update(T=C_NAMES[job.dtype], Real=C_NAMES[compute_type(job.dtype)])
    name = f"bn_{job.kind}_{label}_{SHORT_NAMES[job.dtype]}"
    if "V" not in context:
        return render.function(f"batchnorm/{template}", name, **context)
    # The kernels for packs and for single values share one body, which is a template in V.
    body = render.function(f"batchnorm/{template}", f"{job.kind}_{label.removesuffix('_scalar')}", **context)
    entry = render.function("batchnorm/entry.cu", name, body=body.name, arguments=list(types), **context)
    return replace(entry, headers=body.headers, body=body)
