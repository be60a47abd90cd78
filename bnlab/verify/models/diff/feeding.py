"""Gives one set of inputs to two sides, which may name, order, type and lay them out differently."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from bnlab.codegen.signature import signature_of
from bnlab.dtypes import DType
from bnlab.errors import InputError, ModelError
from bnlab.model import Model
from bnlab.verify.comparing.compare import host_array
from bnlab.verify.models.diff.onnx_side import onnx_side, read
from bnlab.verify.models.diff.steps import Side, Values, is_float


class Subject:
    """What the user gave as one side, before it has seen the inputs."""

    def __init__(self, letter: str, source: Any) -> None:
        self.letter, self.source = letter, source
        self.model: ir.Model | None = None
        if hasattr(source, "named_modules"):
            from bnlab.verify.models.diff.module_side import input_names

            self.kind, self.names = "module", input_names(source)
            return
        self.kind = "compiled model" if isinstance(source, Model) else "file"
        if isinstance(source, ir.Model):
            self.model = source
        elif isinstance(source, str | onnx.ModelProto | Model) or hasattr(source, "__fspath__"):
            try:
                self.model = read(source)
            except (InputError, ModelError) as error:
                raise type(error)(f"Side {letter}: {error}") from error
        else:
            raise InputError(
                f"Side {letter} is a {type(source).__name__}. Pass a torch.nn.Module, the path of an ONNX "
                "file, an onnx.ModelProto, or what bnlab.compile returns."
            )
        self.names = [value.name or "" for value in self.model.graph.inputs]

    def side(self, label: str, arrays: Values, *, whole: bool = False) -> Side:
        """An input that doesn't fit as it is, is tried with its channels last, or first."""
        failures = []
        for moved in _layouts(arrays):
            try:
                side = self._side(label, moved, whole)
            except InputError as error:
                failures.append(error)
            else:
                side.moved = bool(failures)
                return side
        raise InputError(f"Side {self.letter} (the {self.kind}): {failures[0]}") from failures[0]

    def _side(self, label: str, arrays: Values, whole: bool) -> Side:
        if self.model is None:
            return self._module_side(label, arrays, whole)
        if arrays.keys() != set(self.names):
            misplaced = any(a != b and a in self.names for a, b in zip(arrays, self.names, strict=False))
            if len(arrays) != len(self.names) or misplaced:
                raise InputError(
                    f"Its inputs are {self.names}, but these were given: {list(arrays)}. Pass one array each."
                )
            arrays = dict(zip(self.names, arrays.values(), strict=True))
        signature = signature_of(self.model.graph)
        feeds = {each.name: _cast(arrays[each.name], each.dtype) for each in signature.inputs}
        signature.bind([(array.shape, array.dtype) for array in feeds.values()])
        compiled = self.source if isinstance(self.source, Model) else None
        side = onnx_side(label, self.model, feeds, compiled)
        side.feeds = {name: feeds[name] for name in arrays} | side.feeds  # in the order of the other side's
        return side

    def _module_side(self, label: str, arrays: Values, whole: bool) -> Side:
        from bnlab.verify.models.diff.module_side import module_side, weight_types

        types = weight_types(self.source)
        feeds = {name: _cast(x, types[0]) if types else x for name, x in arrays.items()}
        try:
            return module_side(label, self.source, feeds, whole=whole)
        except Exception as error:  # it is the user's code
            raise InputError(f"The module fails on {described(feeds)}: {error}.") from error


def named(inputs: Any, subjects: Sequence[Subject]) -> Values:
    """The inputs as arrays, in the order of a side that knows their names. The other goes by position."""
    files = [subject.names for subject in subjects if subject.model is not None]
    if not isinstance(inputs, Mapping):
        given = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
        if len(files) == 2 and set(files[0]) == set(files[1]) and len(files[0]) == len(given):
            names = files[0]
        else:  # names that no side has, so that both take them by position
            names = [f"input {index}" for index in range(len(given))]
        inputs = dict(zip(names, given, strict=True))
    orders = [names for names in files if set(names) == set(inputs)]
    modules = (s.names for s in subjects if s.model is None and set(s.names) >= set(inputs))
    orders += [[name for name in names if name in inputs] for names in modules]
    order = next(iter(orders), inputs)
    return {str(name): host_array(inputs[name], f"Input {name!r}") for name in order}


def described(feeds: Values) -> str:
    return ", ".join(f"{name!r} ({x.dtype} {x.shape})" for name, x in feeds.items()) or "no inputs"


def _layouts(arrays: Values) -> Iterator[Values]:
    yield arrays
    if images := [name for name, x in arrays.items() if is_float(x) and x.ndim > 3]:
        for axes in (1, -1), (-1, 1):
            yield arrays | {name: np.ascontiguousarray(np.moveaxis(arrays[name], *axes)) for name in images}


def _cast(array: Any, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False) if is_float(array) and is_float(np.empty(0, dtype)) else array
