"""Every private name of PyTorch that bnlab uses, each with a slower or safer way to do without it.

A name is tried once, at import, since a release may drop it or change its arguments.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(path: str, trial: Callable[[Any], object] = id) -> Any:
    """The object at `path` under torch, or None if it is gone or `trial` fails on it."""
    try:
        trial(found := attrgetter(path)(torch))
    except Exception:
        return None
    return found


def _call(function: Callable[[], object]) -> object:
    return function()


def _vector() -> Tensor:
    return torch.empty(1, device="cpu")


def _guard(guards: Any, like: Tensor) -> Callable[[Tensor], bool]:
    sizes, strides = [list(like.shape)], [list(like.stride())]
    return guards(like, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


_guards = _private("_C._dynamo.guards.TensorGuards", lambda guards: _guard(guards, x := _vector())(x))
_empty_cpu = _private("_C._dynamo.guards._empty_strided_cpu", lambda empty: empty((1,), (1,), torch.float32))
_raw_stream = _private("_C._cuda_getCurrentRawStream")  # trying it would start CUDA
_use_count = _private("_C._storage_Use_Count", lambda count: count((_ := torch.UntypedStorage(1))._cdata))
_in_functorch = _private("_C._are_functorch_transforms_active", _call)
_dispatch_modes = _private("_C._len_torch_dispatch_stack", _call)
_is_tracing = _private("_C._is_tracing", _call) or getattr(torch.jit, "is_tracing", bool)
_has_dual_level = _private("autograd.forward_ad._current_level") is not None
_has_exporting_flag = _private("compiler._is_exporting_flag") is not None

# The shared library that links PyTorch's OpenMP.
LIBRARY: str | None = _private("_C.__file__")


def matcher(like: Tensor) -> Callable[[Tensor], bool]:
    """Tests a tensor for the dtype, device, shape, strides and sign of `like`.

    Rule out sparse and nested tensors first: torch.compile's guard aborts the process on them.
    """
    if _guards is not None:
        return _guard(_guards, like)

    def facts(x: Tensor) -> tuple[Any, ...]:
        return x.dtype, x.device, x.shape, x.stride(), x.is_neg()

    expected = facts(like)
    return lambda x: facts(x) == expected


def cpu_allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Callable[[], Tensor]:
    if _empty_cpu is not None:  # it skips the dispatcher, which is half of the cost
        return partial(_empty_cpu, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device="cpu")


def current_stream(device: int | None) -> Callable[[], int]:
    if _raw_stream is not None:  # the public call costs as much as a launch
        return partial(_raw_stream, device)
    return lambda: torch.cuda.current_stream(device).cuda_stream


def storage_users(storage: Any) -> int | None:
    """How many tensors hold the storage, plus a constant. None if that can't be told."""
    return None if _use_count is None else _use_count(storage._cdata)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD may be at work."""
    return _in_functorch is None or not _has_dual_level or _in_functorch() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether TorchScript's tracer or a dispatch mode may be at work."""
    return _dispatch_modes is None or _is_tracing() or _dispatch_modes() > 0


def is_exporting() -> bool:
    """The compilers of the releases that have this flag take the public function to be always true."""
    return torch.compiler._is_exporting_flag if _has_exporting_flag else torch.compiler.is_exporting()


def bare_apply(function: Any) -> Callable[..., Any]:
    """Function.apply without its Python wrapper, which only serves torch.func and costs a small kernel."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def stored_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and buffers, without the slow Module.__getattr__. Raises KeyError if they have moved."""
    fields = vars(module)
    return fields["_parameters"], fields["_buffers"]


def check_rank(layer: torch.nn.Module, x: Tensor) -> None:
    """A BatchNorm's own check of its input's rank, which subclasses override."""
    if hasattr(layer, "_check_input_dim"):
        layer._check_input_dim(x)  # type: ignore[operator]


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """What torch.compile wrapped. A wrapper exports too, with longer names for its weights."""
    return getattr(module, "_orig_mod", module)


def eagerly() -> AbstractContextManager[Any]:
    """Turns torch.compile off for a while. If nothing was compiled, that would only import the compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def size_conditions(x: Tensor) -> Callable[[], list[tuple[str, Any]]]:
    """For an input under torch.export: what its free axis 0 has been assumed to be so far, and where."""
    try:
        size: Any = x.shape[0]
        symbol, guards = str(size), size.node.shape_env.guards
    except (AttributeError, IndexError):
        return list

    def conditions() -> list[tuple[str, Any]]:
        try:
            return [(str(g.expr).replace(symbol, "batch"), g.sloc.framework_loc) for g in guards]
        except AttributeError:
            return []

    return conditions


def operators_run_by(call: Callable[[], object]) -> list[str]:
    """Their names, or none if that can't be told. A profiler would leave hooks that slow later launches."""
    names = []

    def record(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))

    mode = _private("utils._python_dispatch.TorchDispatchMode")
    with type("Watch", (mode,), {"__torch_dispatch__": record})() if mode else nullcontext():
        call()
    return names
