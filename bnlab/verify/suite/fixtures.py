"""Writes the suite's inputs and expected values in forms that other projects' tests can read."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bnlab.errors import InputError
from bnlab.graph.writing import write_files
from bnlab.verify import tolerance
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite import modes
from bnlab.verify.suite.entries import suite
from bnlab.verify.suite.modes import TENSORS, Inputs, one_of

BUDGET = 1 << 14  # elements: small enough to commit
Files = Iterator[tuple[str, bytes]]


class Fixture:
    """One case's inputs, with the float64 results and the error allowed for each element."""

    def __init__(self, name: str, mode: str, inputs: Inputs, convention: str) -> None:
        self.name, self.mode, self.inputs = name, mode, {k: v for k, v in inputs.items() if v is not None}
        self.expected = modes.expected(mode, inputs, convention)
        self.allowed = tolerance.allowed(mode, inputs, convention)


def fixture_names(mode: str = "inference", **options: Any) -> list[str]:
    return list(_makers(mode, options))


def write_fixtures(
    directory: str | os.PathLike[str],
    *,
    format: str = "onnx",
    mode: str = "inference",
    case: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Write the suite, one of its cases, or a published case. `options` are those of `suite`."""
    writer = _WRITERS[one_of(format, _WRITERS, "format")]
    options.setdefault("convention", "onnx" if format == "onnx" else "pytorch")
    if format == "onnx" and options["convention"] != "onnx":
        raise InputError(
            "An ONNX model follows ONNX's convention. Leave the convention out, or choose another format."
        )
    makers = _makers(mode, options)
    if case is not None:
        makers |= _published()
        if case not in makers:
            raise InputError(
                f"No case is called {case!r}. `bnlab fixtures --list --mode {mode}` gives the names."
            )
        makers = {case: makers[case]}
    files = {Path(directory, name): data for make in makers.values() for name, data in writer(make())}
    changed = [path for path, data in files.items() if path.exists() and path.read_bytes() != data]
    if changed and not overwrite:
        raise InputError(
            f"{changed[0]} exists and differs, so nothing was written. Use another folder, or "
            "overwrite it (--force)."
        )
    write_files(files, make_folders=True)
    return list(files)


def _makers(mode: str, options: dict[str, Any]) -> dict[str, Callable[[], Fixture]]:
    makers: dict[str, Callable[[], Fixture]] = {}
    for entry in suite(mode, **{"budget": BUDGET, **options}):
        c = entry.case
        degenerate = c.count < 2 and mode not in ("inference", "backward_eval")
        if degenerate or (c.size and not entry.required):
            continue  # engines may fairly differ on these
        extras = [c.data] * (c.data not in ("plain", "exact")) + [c.dtype] * (c.dtype != "float32")
        extras += [f"eps {c.eps:g}"] * (c.eps != 1e-5) + [f"momentum {c.momentum:g}"] * (c.momentum != 0.1)
        extras += [f"{c.magnitude:g}".replace("+", "").replace("-", "m")] * (c.magnitude != 1)
        name = re.sub(r"\W+", "_", " ".join([mode, "x".join(map(str, c.shape)), *extras]))
        name += "_again" * (name in makers)
        makers[name] = lambda name=name, c=c: Fixture(name, mode, c.inputs(), c.convention)  # type: ignore[misc]
    return makers


def _published() -> dict[str, Callable[[], Fixture]]:
    from bnlab.zoo import CASES

    def make(name: str) -> Fixture:
        case = CASES[name]
        inputs: dict[str, Any] = {key: a.astype(np.float32) for key, a in case.arguments.items()}
        return Fixture(
            name, case.mode, inputs if case.mode == "backward" else inputs | {"eps": case.eps}, "onnx"
        )

    return {name: lambda name=name: make(name) for name in CASES}  # type: ignore[misc]


def _npz(fixture: Fixture) -> Files:
    arrays = dict(fixture.inputs)
    for name, expected in fixture.expected.items():
        arrays |= {f"expected_{name}": expected, f"tolerance_{name}": fixture.allowed[name]}
    with tempfile.TemporaryFile() as file:
        np.savez_compressed(file, **arrays)
        file.seek(0)
        yield f"{fixture.name}.npz", file.read()


def _onnx(fixture: Fixture) -> Files:
    """data.json holds the tolerances, as ONNX's test loader reads them."""
    import json

    from onnx import numpy_helper

    from bnlab.verify.suite.node_model import node_feeds, node_model, require_onnx_mode

    require_onnx_mode(fixture.mode)
    feeds = node_feeds(fixture.inputs)
    model = node_model(fixture.mode, feeds, fixture.inputs)
    inputs: dict[str, Any] = dict(zip(("x", "scale", "bias", "mean", "var"), feeds.values(), strict=True))
    inputs |= {"running_mean": inputs["mean"], "running_var": inputs["var"], "eps": 1e-5, "momentum": 0.9}
    inputs |= fixture.inputs
    expected: dict[str, Array] = {}
    allowed: dict[str, Array] = {}
    for mode in ("inference",) if fixture.mode == "inference" else ("train", "running"):
        expected |= modes.expected(mode, inputs, "onnx")
        allowed |= tolerance.allowed(mode, inputs, "onnx")
    names = [name for name in ("y", "new_mean", "new_var") if name in expected]
    rtol = 64 * tolerance.roundoff(feeds["X"].dtype) / (8 if feeds["X"].itemsize == 2 else 1)
    atol = max(float((allowed[n] - rtol / 2 * np.abs(expected[n])).max(initial=0)) for n in names)
    folder = f"test_batchnorm_{fixture.name}"
    yield f"{folder}/model.onnx", model.SerializeToString()
    yield f"{folder}/data.json", json.dumps({"rtol": rtol, "atol": atol}).encode()
    results = [expected[n].astype(feeds["X" if n in TENSORS else "input_mean"].dtype) for n in names]
    for kind, values, arrays in (
        ("input", model.graph.input, feeds.values()),
        ("output", model.graph.output, results),
    ):
        for i, (value, array) in enumerate(zip(values, arrays, strict=True)):
            yield (
                f"{folder}/test_data_set_0/{kind}_{i}.pb",
                numpy_helper.from_array(array, value.name).SerializeToString(),
            )


def _header(fixture: Fixture) -> Files:
    """16-bit inputs are written as the floats that they equal."""
    shape = fixture.inputs["x"].shape
    if not np.prod(shape):  # C++ has no empty arrays
        return
    lines = [
        f"// BatchNorm, {fixture.mode}, channels first. Written by `bnlab fixtures`.",
        "// An element passes if std::abs(actual - expected) <= tolerance, which NaN never does.",
        "#pragma once",
        "",
        f"namespace batchnorm_{fixture.name} {{",
        f"constexpr long long shape[] = {{{', '.join(map(str, shape))}}};",
    ]
    for name, value in fixture.inputs.items():
        lines.append(
            _array(name, value) if np.ndim(value) else f"constexpr double {name} = {float(value)!r};"
        )
    for name, expected in fixture.expected.items():
        lines += [
            _array(f"expected_{name}", expected),
            _array(f"tolerance_{name}", fixture.allowed[name], "{:.3g}"),
        ]
    yield f"{fixture.name}.hxx", "\n".join([*lines, "}", ""]).encode()


def _array(name: str, array: Array, form: str = "{!r}") -> str:
    if array.dtype == np.float64:
        kind, items = "double", [form.format(v) for v in array.reshape(-1).tolist()]
    else:
        kind, items = "float", [f"{v!s}f" for v in array.astype(np.float32).reshape(-1)]
    rows = ("    " + ", ".join(items[i : i + 6]) + "," for i in range(0, len(items), 6))
    return "\n".join([f"constexpr {kind} {name}[] = {{", *rows, "};"])


_WRITERS: Mapping[str, Callable[[Fixture], Files]] = {"onnx": _onnx, "npz": _npz, "header": _header}
