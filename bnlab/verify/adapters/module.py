"""A PyTorch layer, or its class, as the function that the suite calls."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from bnlab.errors import InputError
from bnlab.verify.adapters.target import ARRAYS, Target
from bnlab.verify.cases import Case
from bnlab.verify.suite.modes import MODES, one_of

# A faulty layer doesn't behave as a BatchNorm, so only its names can tell what its vectors are.
_SPELLINGS = {
    "scale": "weight|gamma|scale",
    "bias": "bias|beta|shift|offset",
    "mean": r"(\w*_)?(mean|mu)",
    "var": r"(\w*_)?var(iance)?",
}
_SETTINGS = {"eps": ("eps", "epsilon"), "momentum": ("momentum", "decay")}
_TRIAL_CHANNELS = 5


def is_layer(thing: Any) -> bool:
    """Whether it is a module's class, or a module that takes x alone. Any other module is a function."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if isinstance(thing, type) or not isinstance(thing, torch.nn.Module):
        return isinstance(thing, type) and issubclass(thing, torch.nn.Module)
    return any(True for _ in (*thing.parameters(), *thing.buffers())) and _takes_x_alone(thing.forward)


def _takes_x_alone(forward: Callable[..., Any]) -> bool:
    try:
        inspect.signature(forward).bind(None)
    except (TypeError, ValueError):
        return False
    return True


class ModuleTarget(Target):
    kind = "a PyTorch layer"
    ranks = None

    def __init__(self, thing: Any, mode: str, arrays: str) -> None:
        from bnlab.torch_norms import recognise, vectors_of

        self.thing, self.name = thing, getattr(thing, "__name__", type(thing).__name__)
        self.arrays = one_of(
            "torch" if arrays == "numpy" else arrays, ("torch", "torch-cuda"), "kind of array"
        )
        self.backend = f"a layer, called with {ARRAYS[self.arrays]}"
        self.arguments = "" if self.arrays == "torch" else f", arrays={arrays!r}"
        try:
            layer = thing(_TRIAL_CHANNELS) if isinstance(thing, type) else thing
        except Exception as error:  # it is the user's code
            raise InputError(
                f"Can't build {self.name}({_TRIAL_CHANNELS}): {error}. Pass an instance, or a class whose "
                "constructor needs only the number of channels."
            ) from error
        norm = recognise(layer)
        spelled = {
            role: name
            for role, pattern in _SPELLINGS.items()
            for name in vectors_of(layer)
            if re.fullmatch(f"_?({pattern})", name)
        }
        found = norm.names if norm else spelled
        self.names = {role: name for role, name in found.items() if getattr(layer, name) is not None}
        self.axis = norm.axis if norm else 1
        self.children = [name for name, _ in layer.named_children() if name != "parametrizations"]
        needed = {"scale"} if mode in ("train", "backward") else {"mean", "var"}
        if not needed <= self.names.keys() and not (norm and needed == {"scale"}):
            raise InputError(
                f"Can't tell which of {self.name}'s tensors {vectors_of(layer)} are its scale, bias, mean "
                "and variance. Pass one layer, with PyTorch's names; bnlab.audit takes a whole model."
            )
        if norm and norm.frozen and mode in ("train", "backward", "running"):
            raise InputError(
                f"{self.name} is frozen: it never uses the batch's statistics. Check mode 'inference'."
            )
        holder = inspect.signature(thing).parameters if isinstance(thing, type) else vars(layer)
        self.settings = {key: name for key, names in _SETTINGS.items() for name in names if name in holder}
        # With no way to pass them, it is judged at its own. One with no eps at all should have the usual one.
        own = {"eps": (norm and norm.eps) or Case.eps, "momentum": (norm and norm.momentum) or Case.momentum}
        used = ("momentum",) if mode == "running" else ("eps",)
        fixed: dict[str, Any] = {key: own[key] for key in used if key not in self.settings}
        absent = tuple(role for role in ("bias", "scale") if role in {*MODES[mode].inputs} - {*self.names})
        self.fixed = fixed | ({"absent": absent} if absent else {})

    def notes(self) -> list[str]:
        bypassed = [f"its children were bypassed: {', '.join(self.children)}"] * bool(self.children)
        return super().notes() + bypassed

    def function(self, case: Case) -> Callable[..., Any]:
        def call(*arrays: Any, **_: float) -> Any:
            given = dict(zip(MODES[case.mode].inputs, arrays, strict=True))
            given = {name.removeprefix("running_"): array for name, array in given.items()}
            if "inv_std" in given:
                given["var"] = (given["inv_std"].double() ** -2 - case.eps).to(given["inv_std"].dtype)
            layer, x = self._build(case, given), given["x"]
            if "dy" in given:
                return self._gradients(layer, x.detach().requires_grad_(), given["dy"])
            y = layer(x.movedim(1, self.axis))
            if case.mode == "running":
                return [getattr(layer, self.names[role]).detach() for role in ("mean", "var")]
            return y.movedim(self.axis, 1)

        return call

    def _build(self, case: Case, given: dict[str, Any]) -> Any:
        """A new layer of the case's width, in its mode, that holds the case's vectors."""
        import torch

        from bnlab.torch_modules import cpu_copy

        channels, settings = case.shape[1], {name: getattr(case, key) for key, name in self.settings.items()}
        with torch.random.fork_rng(devices=[]):
            if isinstance(self.thing, type):
                layer = self.thing(channels, **settings)
            else:
                layer = cpu_copy(self.thing)
                widths = [name for name in vars(layer) if re.search("features|channels", name)]
                vars(layer).update(settings | dict.fromkeys(widths, channels))
        like = next((v for v in given.values() if v is not None and v.ndim == 1), given["x"])
        for name in self.children:
            setattr(layer, name, torch.nn.Identity())
        for role, name in self.names.items():
            held, vector = getattr(layer, name), given.get(role)
            if vector is None:
                vector = like.new_full([channels], role in ("scale", "var"))
            axis = held.shape.index(held.numel()) if held.numel() > 1 else min(1, held.ndim - 1)
            shaped = vector.clone().view([-1 if index == axis else 1 for index in range(held.ndim)])
            is_parameter = isinstance(held, torch.nn.Parameter)
            setattr(layer, name, torch.nn.Parameter(shaped, held.requires_grad) if is_parameter else shaped)
        layer.to(like.device).train(case.mode in ("train", "backward", "running"))
        return layer

    def _gradients(self, layer: Any, x: Any, dy: Any) -> Any:
        import torch

        affine = [getattr(layer, self.names[role]) for role in ("scale", "bias") if role in self.names]
        wanted = affine if len(affine) == 2 and all(tensor.requires_grad for tensor in affine) else []
        with torch.enable_grad():
            return torch.autograd.grad(layer(x.movedim(1, self.axis)).movedim(self.axis, 1), [x, *wanted], dy)
