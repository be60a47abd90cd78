"""A standalone header: a namespace around the kernels, the weights and the Session class."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from bnlab.codegen import opening, render
from bnlab.codegen.host import Host
from bnlab.codegen.operators.dims import is_static, quotient, text
from bnlab.codegen.operators.work import Tensor
from bnlab.codegen.program import Program
from bnlab.codegen.tracer import Traced
from bnlab.dtypes import C_NAMES
from bnlab.standalone.stamp import digest
from bnlab.standalone.weights import Weights


@dataclass(frozen=True)
class Port:
    """An input or output, as C text."""

    name: str
    type: str
    size: str
    shape: str

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Port":
        return cls(name, C_NAMES[tensor.dtype], str(tensor.size), text(tensor.shape))


def whole(inside: str, program: Program, common: Mapping[str, object]) -> str:
    """The header around a body."""
    macros = dict.fromkeys(re.findall(r"^#define (\w+)", inside, re.MULTILINE))
    parts = {"version": digest(inside), "macros": macros, "includes": render.includes(program)}
    return render.template("standalone/header.j2", body=inside, **parts, **common) + "\n"


def is_untouched(old: str, program: Program, common: Mapping[str, object]) -> bool:
    inside = re.search(r"^inline namespace (v\w+) \{\n\n(.*)\n\n\}  // namespace \1$", old, re.M | re.S)
    return inside is not None and old == whole(inside[2], program, common)


def body(program: Program, traced: Traced, weights: Weights, common: Mapping[str, object]) -> str:
    cuda = program.target == "cuda"
    # The main converts its data with `widen` and `narrow`, which on CUDA the toolkit's types do themselves.
    outside = "" if cuda else "widen narrow"
    host_code = render.template(
        "standalone/session.j2",
        entry_point="" if cuda else render.entry_point(program, "static inline"),
        host=Host(program) if cuda else None,
        has_scratch=bool(program.scratch[0]),
        weights=weights,
        inputs=[Port.of(f"input{i}", tensor) for i, tensor in enumerate(traced.inputs)],
        outputs=[Port.of(f"output{i}", tensor) for i, tensor in enumerate(traced.outputs)],
        sizes=[str(size) for size in traced.sizes],
        conditions=[*(f"{size} >= 0" for size in traced.sizes), *map(str, traced.conditions)],
        deduced=_deduced(traced),
        **common,
    )
    # Internal linkage, so that any number of models and source files link into one program.
    kernels = render.kernels(program, f"{host_code}\n{outside}")
    kernels = kernels.replace('extern "C" __global__', "static __global__")
    return "\n\n".join([opening.describe(program), kernels, host_code])


def _deduced(traced: Traced) -> str | None:
    """C for the only dynamic size, where an input's length gives it."""
    for i, tensor in enumerate(traced.inputs if len(traced.sizes) == 1 else ()):
        if is_static([each := quotient(tensor.size, traced.sizes[0])]) and each != 0:
            return f"input{i}.size() / {each}"
    return None
