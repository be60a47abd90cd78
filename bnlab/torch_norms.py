"""Finds BatchNorm in a PyTorch module, however it is written.

A layer counts if it behaves as one: a copy of it runs on made-up vectors, and its result shows which is the
scale, the bias, the mean and the variance, and what eps and momentum it applies. No name is trusted.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from bnlab.torch_modules import StockLayer, cpu_copy

STOCK_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_MOST_VECTORS = 6  # of one length in a layer; each order of them is tried
_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_ATEN_ARGUMENTS = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
_FUNCTIONS: dict[Any, tuple[str, ...]] = {
    torch.nn.functional.batch_norm: _ARGUMENTS,
    torch.batch_norm: _ATEN_ARGUMENTS,
    torch.ops.aten.batch_norm.default: _ATEN_ARGUMENTS,
}


@dataclass(frozen=True, eq=False)
class Norm:
    """One BatchNorm, as it behaves in the mode that it was found in."""

    name: str  # qualified; "" for the model itself
    module: torch.nn.Module | None  # None for a bare call of batch_norm
    eps: float
    uses_batch: bool  # it normalises by the batch's statistics
    updates: bool  # it changes its stored statistics
    momentum: float | None  # the weight of a new batch in training; None for a plain average, or if frozen
    frozen: bool = False  # it uses its stored statistics even in training mode
    eps_place: Literal["inside", "outside"] = "inside"  # of the square root
    axis: int = 1  # of the channels: 1 or -1
    alone: bool = True  # the module gives the normalised input, with no activation or other step
    names: dict[str, str] = field(default_factory=dict)  # the attribute for each role that the module has
    given: dict[str, Tensor] = field(default_factory=dict)  # the arguments of a call of batch_norm
    source: str | None = None  # the child whose result it normalises; None for the module's own input

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The live scale, bias, mean and var, in their own shapes. A role that it lacks is left out."""
        held = {role: getattr(self.module, name, None) for role, name in self.names.items()}
        return self.given or {role: tensor for role, tensor in held.items() if tensor is not None}


def find(module: torch.nn.Module) -> list[Norm]:
    """The layers of `module` that are BatchNorms. It changes nothing; only `watch` sees bare calls."""
    found = (recognise(part, name) for name, part in module.named_modules())
    return [norm for norm in found if norm is not None]


def recognise(layer: torch.nn.Module, name: str = "") -> Norm | None:
    """`layer` as a BatchNorm, if it holds one's vectors itself and applies them as one."""
    if isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params():
        return None
    library = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind)).__module__
    if not isinstance(layer, StockLayer):
        return None if library.startswith("torch.") else _probe(layer, name)
    plain = library.startswith(("torch.nn.", "bnlab.nn."))
    if not plain and (probed := _probe(layer, name)):
        return probed
    stock: Any = layer
    tracked = stock.running_mean is not None
    return Norm(
        name,
        layer,
        stock.eps,
        uses_batch=layer.training or not tracked,
        updates=tracked and layer.training and stock.track_running_stats and stock.momentum != 0,
        momentum=stock.momentum,
        alone=plain and all(child is _parametrizations(layer) for child in layer.children()),
        names=STOCK_NAMES,
    )


def _parametrizations(layer: torch.nn.Module) -> Any:
    return getattr(layer, "parametrizations", None)


@contextmanager
def watch(
    module: torch.nn.Module,
    before: Callable[[Norm, Tensor], object],
    after: Callable[[Norm, Tensor | None], object] | None = None,
    norms: list[Norm] | None = None,
) -> Iterator[None]:
    """Reports each normalisation that `module` does in this thread, bare calls of batch_norm included.

    `before(norm, x)` gets the input, with channels on `norm.axis`. What it writes into `norm.tensors` is
    used. `after(norm, y)` gets the normalised result, or None where the layer doesn't show it. This adds
    hooks for a while, so pass a copy of a user's module. `norms` is `find(module)`, if that is at hand.
    """
    watcher = _Watcher(module, find(module) if norms is None else norms, before, after)
    with ExitStack() as stack:
        for part in watcher.names:
            stack.enter_context(part.register_forward_pre_hook(watcher.enter, with_kwargs=True))
            stack.enter_context(part.register_forward_hook(watcher.leave, always_call=True))
        stack.enter_context(watcher)
        yield


@dataclass
class _Frame:
    """One call of a module."""

    module: torch.nn.Module
    norm: Norm | None
    announced: bool = False
    answered: bool = False
    bare_calls: int = 0


class _Watcher(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module, norms: list[Norm], before: Any, after: Any) -> None:
        super().__init__()
        self.names = {part: name for name, part in module.named_modules()}
        self.norms = {norm.module: norm for norm in norms}
        self.before, self.after = before, after or (lambda norm, y: None)
        self.frames = [_Frame(module, None)]

    def enter(self, part: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.frames.append(frame := _Frame(part, self.norms.get(part)))
        if frame.norm and frame.norm.source is None:
            self._announce(frame, next(iter([*args, *kwargs.values()]), None))

    def leave(self, part: torch.nn.Module, args: Any, y: Any) -> None:
        frame, parent = self.frames.pop(), self.frames[-1]
        if frame.norm and frame.announced and not frame.answered:
            self.after(frame.norm, y if frame.norm.alone else None)
        source = parent.norm and parent.norm.source
        if source and not parent.announced and part is parent.module.get_submodule(source):
            self._announce(parent, y)

    def _announce(self, frame: _Frame, x: Any) -> None:
        if isinstance(x, Tensor) and x.ndim > 1:
            frame.announced = True
            self.before(frame.norm, x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _FUNCTIONS:
            return func(*args, **kwargs)
        frame = self.frames[-1]
        if not frame.announced:
            passed = dict(zip(_FUNCTIONS[func], args, strict=False)) | kwargs
            self.before(norm := self._bare(frame, passed), passed["input"])
            self.after(norm, y := func(*args, **kwargs))
            return y
        y = func(*args, **kwargs)
        if not frame.answered:
            frame.answered = True
            self.after(frame.norm, y)
        return y

    def _bare(self, frame: _Frame, passed: dict[str, Any]) -> Norm:
        given = {role: passed[name] for role, name in STOCK_NAMES.items() if passed.get(name) is not None}
        frame.bare_calls += 1
        name = self.names[frame.module] + (f"#{frame.bare_calls}" if frame.bare_calls > 1 else "")
        owners = (
            n for n in self.norms.values() if "mean" in given and n.tensors.get("mean") is given["mean"]
        )
        owner = next(owners, None)  # as in F.batch_norm(x, self.bn.running_mean, ...)
        training, momentum = bool(passed.get("training")), passed.get("momentum", 0.1)
        return Norm(
            owner.name if owner else name,
            owner.module if owner else None,
            passed.get("eps", 1e-5),
            uses_batch=training,
            updates=training and "mean" in given and momentum != 0,
            momentum=momentum,
            given=given,
        )


class _Bypass(torch.nn.Module):
    """Stands in for a child, such as an activation, and notes whether it comes before the normalisation."""

    def __init__(self, name: str, probe: "_Probe") -> None:
        super().__init__()
        self.name, self.probe = name, probe

    def forward(self, x: Tensor) -> Tensor:
        if x is self.probe.x:
            self.probe.source = self.name
        return x


class _Probe:
    """A float64 copy of a layer, with its children bypassed and made-up values in its vectors."""

    def __init__(self, layer: torch.nn.Module, names: list[str]) -> None:
        self.layer = cpu_copy(layer).double()
        self.x: Tensor | None = None
        self.source: str | None = None
        for name, child in list(self.layer.named_children()):
            if child is not _parametrizations(self.layer):
                setattr(self.layer, name, _Bypass(name, self))
        self.channels = getattr(layer, names[0]).numel()
        self.random = torch.Generator().manual_seed(0)
        self.vectors = {name: 1 + 3 * self.draw(self.channels) for name in names}

    def draw(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.random, dtype=torch.float64, device="cpu")

    def run(self, x: Tensor, axis: int, training: bool) -> Tensor:
        """x has channels on axis 1, and is passed with them on `axis`. The result is (channels, values)."""
        for name, vector in self.vectors.items():
            held = getattr(self.layer, name)
            held.data = vector.clone().view(held.shape)
        self.layer.training, self.x = (
            training,
            x.movedim(1, axis).clone(memory_format=torch.contiguous_format),
        )
        y = self.layer.forward(self.x)
        if y.shape != self.x.shape:
            raise ValueError("it is no normalisation")
        return _rows(y.movedim(axis, 1))


def _rows(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1)


def vectors_of(layer: torch.nn.Module) -> list[str]:
    """The names of a layer's own tensors that may hold one value for each channel."""
    held = (
        dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False)) | vars(layer)
    )
    by_length: dict[int, list[str]] = {}
    for key, value in held.items():
        if isinstance(value, Tensor) and value.is_floating_point() and 0 < value.numel() in value.shape:
            by_length.setdefault(value.numel(), []).append(key)
    return max(by_length.values(), key=len, default=[])


def _probe(layer: torch.nn.Module, name: str) -> Norm | None:
    names = vectors_of(layer)
    if not 2 <= len(names) <= _MOST_VECTORS:
        return None
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        probe = None
        for rank, axis in ((4, 1), (3, 1), (5, 1), (3, -1), (4, -1), (2, 1)):
            with suppress(Exception):  # the user's code may refuse a rank in any way
                probe = probe or _Probe(layer, names)
                side = 3 if probe.channels == 2 else 2  # so that a wrong axis can't broadcast
                # Far above the mean, a Relu or a SiLU that forward() applies itself changes nothing.
                x = 200 + 100 * probe.draw(side + 2 * (rank == 2), probe.channels, *[side] * (rank - 2))
                norm = _fit(probe, x, axis)
                return norm and _in_training(replace(norm, name=name, module=layer), probe, x, layer.training)
    return None


def _fit(probe: _Probe, x: Tensor, axis: int) -> Norm | None:
    """Eval mode must give gain * x + offset in each channel, with roles for the vectors that explain both."""
    rows, y = _rows(x), probe.run(x, axis, training=False)
    centred = rows - rows.mean(1, keepdim=True)
    gain = (centred * y).sum(1) / centred.square().sum(1)
    offset = y.mean(1) - gain * rows.mean(1)
    if not torch.allclose(gain[:, None] * rows + offset[:, None], y, rtol=1e-5):
        return None
    optional: list[Any] = [*probe.vectors, None, None]
    for order in dict.fromkeys(permutations(optional, 4)):
        if None in order[2:]:
            continue
        names = {role: name for role, name in zip(STOCK_NAMES, order, strict=True) if name}
        held = {role: probe.vectors[name] for role, name in names.items()}
        if not torch.allclose(held.get("bias", 0) - held["mean"] * gain, offset, atol=2e-3):
            continue
        std = held.get("scale", 1) / gain
        places: dict[Any, Tensor] = {"inside": std**2 - held["var"], "outside": std - held["var"].sqrt()}
        place = min(places, key=lambda place: float(places[place].std(correction=0)))
        eps = places[place]
        if eps.std(correction=0) < 1e-4 and -1e-5 < eps.mean() < 1:
            below = _rows(-x) * gain[:, None] + offset[:, None]
            alone = torch.allclose(probe.run(-x, axis, training=False), below, rtol=1e-5)
            return Norm(
                "",
                None,
                _declared(probe.layer, max(float(eps.mean()), 0)),
                uses_batch=False,
                updates=False,
                momentum=None,
                eps_place=place,
                axis=axis,
                alone=alone,
                names=names,
                source=probe.source,
            )
    return None


def _declared(layer: torch.nn.Module, eps: float) -> float:
    """A measured eps without its rounding error: the layer's own number, if it has one that close."""
    numbers = (value for value in vars(layer).values() if isinstance(value, float))
    return next((n for n in numbers if math.isclose(n, eps, rel_tol=0.05)), float(f"{round(eps, 13):.4g}"))


def _in_training(norm: Norm, probe: _Probe, x: Tensor, training: bool) -> Norm:
    """Add what training mode does: whether the batch decides the result, and how far it moves the mean."""
    assert norm.module is not None
    stored = probe.run(x, norm.axis, training=False)
    try:
        with torch.enable_grad():  # some layers take this for their mode
            frozen = torch.allclose(probe.run(x, norm.axis, training=True), stored)
    except Exception:  # such as one that needs a process group
        frozen, momentum = False, getattr(norm.module, "momentum", None)
    else:
        old, new = probe.vectors[norm.names["mean"]], getattr(probe.layer, norm.names["mean"]).detach()
        momentum = round(float(((new.flatten() - old) / (_rows(x).mean(1) - old)).median()), 6)
    if frozen or getattr(norm.module, "momentum", 0) is None:
        momentum = None
    elif isinstance(norm.module, StockLayer) and momentum:  # it may update once for each part of a batch
        momentum = norm.module.momentum
    active = training and not frozen
    children = (child for child in norm.module.children() if not isinstance(child, torch.nn.Identity))
    return replace(
        norm,
        uses_batch=active,
        updates=active and momentum != 0,
        momentum=momentum,
        frozen=frozen,
        alone=norm.alone and next(children, None) is None,
    )
