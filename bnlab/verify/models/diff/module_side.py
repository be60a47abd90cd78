"""A PyTorch module as steps: the calls that a copy of it makes, recorded so that each can run again alone."""

import inspect
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bnlab import torch_norms
from bnlab.dtypes import Array
from bnlab.peers.any_engine import RunFailed
from bnlab.runtime.arrays import from_numpy, to_numpy
from bnlab.torch_modules import cpu_copy, kept_random_states, leaves, name_of, replace
from bnlab.torch_private import uncompiled
from bnlab.verify.comparing.compare import host_array
from bnlab.verify.models.diff import heap, torch_ops
from bnlab.verify.models.diff.steps import Norm, Side, Step, Values

_IN_PLACE = re.compile(r"__(setitem|i(add|sub|mul|div|truediv|pow|and|or|xor))__|.*[^_]_")
_ESCAPES = {"numpy", "__array__", "__dlpack__"}  # what is done with the data after these can't be seen


def input_names(module: torch.nn.Module) -> list[str]:
    """The parameters that forward() takes by name."""
    with suppress(ValueError):  # a scripted forward() has no signature
        parameters = inspect.signature(uncompiled(module).forward).parameters.values()
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return []


def weight_types(module: torch.nn.Module) -> list[Any]:
    """The NumPy types of its floating-point weights, in the order of first appearance."""
    tensors = (*module.parameters(), *module.buffers())
    types = dict.fromkeys(tensor.dtype for tensor in tensors if tensor.is_floating_point())
    return [to_numpy(torch.zeros(1, dtype=dtype)).dtype for dtype in types]


def module_side(label: str, module: torch.nn.Module, feeds: Values, *, whole: bool = False) -> Side:
    """With `whole`, or if its calls can't be followed, the module is one step. Its errors pass through."""
    module = uncompiled(module)
    by_name = feeds.keys() <= set(input_names(module))

    def call(copy: torch.nn.Module, tensors: Mapping[str, Tensor]) -> Values:
        result = copy(**tensors) if by_name else copy(*tensors.values())
        found = leaves(result, Tensor | int | float).items()  # in the order of PyTorch's exporters
        return {name_of(keys) or f"result{''.join(f'[{key}]' for key in keys)}": y for keys, y in found}

    def run_whole(values: Values) -> Values:
        with _seeded(0):
            return _on_host(call(cpu_copy(module), {name: _tensor(x, True) for name, x in values.items()}))

    stored = set(weight_types(module))
    # TorchScript takes no hooks, and hides its calls.
    if not whole and not any(hasattr(part, "inlined_graph") for part in module.modules()):
        with kept_random_states():  # it tries out layers, to find the BatchNorms
            recorder = _Recorder(cpu_copy(module))
        tensors = {name: recorder.track(_tensor(x, True), name) for name, x in feeds.items()}
        with _seeded(0), recorder:
            results = call(recorder.module, tensors)
        if not recorder.escaped:
            arrays, given, outputs = _on_host(results), dict(feeds), {}
            for name, y in results.items():
                outputs[name] = recorder.name(y) or f"constant {name}"
                given |= {} if recorder.name(y) else {outputs[name]: arrays[name]}
            return Side(label, "module", recorder.steps, given, outputs, stored, arrays)
    arrays = run_whole(feeds)
    outputs = {name: f"output {name}" for name in arrays}
    session = partial(_guarded, lambda values: list(run_whole(values).values()))
    step = Step(type(module).__name__, "Module", tuple(feeds), tuple(outputs.values()), lambda _: session)
    return Side(label, "module", [step], feeds, outputs, stored, arrays)


@dataclass(frozen=True)
class _Value:
    """Stands for a tensor that depends on the inputs, in a recorded call's arguments."""

    name: str


class _Recorder(TorchFunctionMode):
    """Notes each call on a tensor that depends on the inputs. A BatchNorm layer counts as one call."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.steps: list[Step] = []
        self.escaped = False
        self._names: dict[int, tuple[Any, str]] = {}
        self._scopes, self._paused = [""], False
        norms = {norm.module: norm for norm in torch_norms.find(module) if norm.alone and not norm.source}
        for name, part in module.named_modules():
            part.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            part.register_forward_hook(self._leave, always_call=True)
            if part in norms:
                part.forward = partial(self._call_layer, part.forward, norms[part])

    def track(self, tensor: Tensor, name: str) -> Tensor:
        self._names[id(tensor)] = weakref.ref(tensor), name
        return tensor

    def name(self, tensor: Any) -> str | None:
        reference, name = self._names.get(id(tensor), (lambda: None, None))
        return name if reference() is tensor else None

    def _enter(self, name: str, *_: Any) -> None:
        self._scopes.append(name)

    def _leave(self, *_: Any) -> None:
        self._scopes.pop()

    def _call_layer(self, forward: Any, norm: torch_norms.Norm, *args: Any, **kwargs: Any) -> Any:
        return self._record(forward, args, kwargs, norm)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: Any, kwargs: Any, layer: torch_norms.Norm | None = None) -> Any:
        if self._paused or not any(map(self.name, leaves((args, kwargs), Tensor).values())):
            return func(*args, **kwargs)
        self._paused = True
        try:
            return self._step(func, args, kwargs, layer)
        finally:
            self._paused = False

    def _step(self, func: Any, args: Any, kwargs: Any, layer: torch_norms.Norm | None) -> Any:
        called = getattr(func, "__name__", "call")
        self.escaped |= called in _ESCAPES
        template = replace((args, kwargs), Tensor, lambda _, x: _Value(n) if (n := self.name(x)) else x)
        writes = bool(_IN_PLACE.fullmatch(called))
        if writes and args and isinstance(template[0][0], Tensor):  # a constant, such as zeros to be filled
            template = ((args[0].clone(), *template[0][1:]), template[1])
        norm = _norm(layer) if layer else torch_ops.norm_of(func, args, kwargs)  # before it updates itself
        replay = _Replay(func, template, writes or bool(kwargs.get("inplace")), len(self.steps))
        result, made = replay.call(args, kwargs)
        heap.note(sum(tensor.numel() * tensor.element_size() for tensor in made))
        if made:
            inputs = tuple(dict.fromkeys(value.name for value in leaves(template, _Value).values()))
            replay.writes |= bool(args) and result is args[0] and called not in torch_ops.UNCHANGED
            outputs = tuple(f"{len(self.steps)}:{index}" for index in range(len(made)))
            op = "BatchNormalization" if layer else torch_ops.op_of(called, args, kwargs)
            name = self._scopes[-1] or (type(self.module).__name__ if layer else called.strip("_"))
            nodes = torch_ops.nodes_of(called, args, kwargs, inputs, outputs, norm) if args else ()
            nodes = nodes if nodes and template[0][0] == _Value(inputs[0]) else ()
            session = partial(_guarded, replay)
            self.steps.append(Step(name, op, inputs, outputs, lambda _: session, nodes, norm))
            for tensor, output in zip(made, outputs, strict=True):
                self.track(tensor, output)
        return result


@dataclass
class _Replay:
    function: Any
    template: Any
    writes: bool  # into an argument, which must then be a copy
    seed: int

    def call(self, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
        """The result, and the tensors that the call made or changed."""
        torch.default_generator.manual_seed(self.seed)  # so that Dropout drops the same each time
        result = self.function(*args, **kwargs)
        return result, list(leaves(args[0] if self.writes and result is None else result, Tensor).values())

    def __call__(self, feeds: Values) -> list[Array]:
        def argument(keys: Any, x: Any) -> Tensor:
            written = (self.writes and keys == (0, 0)) or keys == (1, "out")
            return _tensor(feeds[x.name], written) if isinstance(x, _Value) else x.clone() if written else x

        with torch.no_grad(), kept_random_states():
            return [to_numpy(y) for y in self.call(*replace(self.template, _Value | Tensor, argument))[1]]


def _norm(layer: torch_norms.Norm) -> Norm:
    return torch_ops.norm(layer.tensors, layer.eps, layer.uses_batch, layer.axis)


def _guarded(function: Callable[[Values], Any], feeds: Any) -> Any:
    try:
        return function(feeds)
    except Exception as error:  # it is the user's code
        raise RunFailed(str(error)) from error


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Runs users' code with no gradients, and puts back the random states that it may draw from."""
    with torch.no_grad(), kept_random_states():
        torch.default_generator.manual_seed(seed)
        yield


def _tensor(array: Array, copy: bool) -> Tensor:
    return from_numpy(np.array(array) if copy or not array.flags.writeable else array, "torch")


def _on_host(results: Values) -> Values:
    return {name: host_array(y, f"The module's {name}") for name, y in results.items()}
