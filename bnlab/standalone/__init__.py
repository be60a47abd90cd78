"""`bnlab.generate`: a model as source that builds with no Python and no bnlab."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from bnlab.codegen import render
from bnlab.codegen.lowering.schedule import require_target
from bnlab.codegen.operators.trace import Undecided
from bnlab.codegen.tracer import Graph, Traced
from bnlab.dtypes import FLOATS
from bnlab.errors import InputError, ModelError
from bnlab.graph.load import Source
from bnlab.graph.writing import write_files
from bnlab.standalone import header, selfcheck, stamp
from bnlab.standalone.weights import Weights

EMBED_UP_TO = 1 << 18  # bytes of weights that "auto" puts in the header


@dataclass(frozen=True)
class Generated:
    """The files that were written. As a path, it is the header's."""

    header: Path
    main: Path
    weights: Path | None
    namespace: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __fspath__(self) -> str:
        return str(self.header)


def generate(
    source: Source,
    directory: str | os.PathLike[str],
    *,
    target: str = "cuda",
    name: str | None = None,
    weights: str = "auto",
    fuse: bool = True,
    plain: bool = False,
    overwrite: bool = False,
) -> Generated:
    """Write a header with a `Session` class, and a main that checks it, into `directory`.

    `name` names the files and the namespace `bnlab_<name>`; the default is the model file's stem.
    `weights` is "embed", "file", or "auto" to embed up to 256 KiB. `plain=True` gives the kernels that a
    student would write. Without `overwrite`, only bnlab's own untouched output for this model is replaced.
    """
    language = require_target(target)
    if not isinstance(directory, str | os.PathLike):
        raise InputError(f"directory must be the path of a folder, not {type(directory).__name__}.")
    if weights not in ("auto", "embed", "file"):
        raise InputError(f"Unknown weights={weights!r}. Use 'embed', 'file' or 'auto'.")
    if name is not None and not re.fullmatch(r"[A-Za-z0-9_]{1,100}", name):
        raise InputError(
            f"The name {name!r} goes into C++. Use up to 100 ASCII letters, digits and underscores."
        )
    graph = Graph(source)
    traced = _trace(graph)
    name = name or _default_name(source)
    program = traced.schedule(language, fuse=fuse, library=False, plain=plain).program
    packed = Weights.of(program)
    embed = weights == "embed" or (weights == "auto" and len(packed.data) <= EMBED_UP_TO)

    folder, cuda = Path(directory), language == "cuda"
    weights_file = folder / f"{name}.{language}.weights"
    result = Generated(
        header=folder / f"{name}.{'cuh' if cuda else 'hpp'}",
        main=folder / f"{name}_main.{'cu' if cuda else 'cpp'}",
        weights=None if embed else weights_file,
        namespace=f"bnlab_{name}",
        inputs=tuple(each.name for each in graph.signature.inputs),
        outputs=graph.output_names,
    )
    common = {
        "namespace": result.namespace,
        "header": result.header.name,
        "weights_file": result.weights and result.weights.name,
        "cuda": cuda,
    }
    text = header.whole(header.body(program, traced, packed, common), program, common)
    check = selfcheck.build(traced)
    mark = stamp.Stamp.of(source, graph.fingerprint(), folder)
    if not overwrite:
        # Earlier releases wrote no stamp. Their main tells the model by its expected values, and their
        # header holds a digest of its body.
        mains = [_main(check, {**common, "weights_file": file}) for file in (None, weights_file.name)]
        ours = stamp.read(result.main) in mains
        mark.check_source(result.header, lambda old: ours and header.is_untouched(old, program, common))
        mark.check_source(result.main, lambda _: ours)
        if result.weights:
            stamp.check_weights(result.weights, packed, result.header)
    files = {result.header: mark.on(text), result.main: mark.on(_main(check, common))}
    write_files(files | ({result.weights: packed.data} if result.weights else {}), make_folders=True)
    return result


def _main(check: selfcheck.Check, common: Mapping[str, object]) -> str:
    return render.template("standalone/main.j2", check=check, **common) + "\n"


def _trace(graph: Graph) -> Traced:
    try:
        traced = graph.trace()
    except Undecided as reason:
        raise ModelError(
            f"Can't write standalone code, since {reason}. Export the model with that fixed, or use "
            "bnlab.compile, which decides at each call."
        ) from None
    for name, tensor in zip(graph.output_names, traced.outputs, strict=True):
        if tensor.dtype not in FLOATS:
            raise ModelError(
                f"Output {name!r} is {tensor.dtype}, and standalone code returns only floating point. "
                "Remove that output."
            )
    return traced


def _default_name(source: Source) -> str:
    stem = "" if isinstance(source, onnx.ModelProto) else Path(source).stem
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[A-Za-z0-9]+", plain))[:100] or "model"
