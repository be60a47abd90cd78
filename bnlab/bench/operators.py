"""The contests of the operator's five works."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

import bnlab
from bnlab import functional
from bnlab.bench.cases import BenchCase
from bnlab.bench.contest import Contest, TimedCall, UnsupportedError, compiled, engine, random_tensor
from bnlab.runtime.arrays import describe, to_numpy

EPS = 1e-5
_ALL = [True] * 3
aten = torch.ops.aten


def _inference(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    return batch_norm(x, mean, var, scale, bias)


def _train(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return batch_norm(x, None, None, scale, bias, True)


def _fused_train(x: Tensor, scale: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return batch_norm(x, None, None, scale, bias, True).add_(residual).relu_()


def _backward(dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inv_std: Tensor) -> Any:
    return aten.native_batch_norm_backward.default(dy, x, scale, None, None, mean, inv_std, True, EPS, _ALL)


def _after_relu(backward: Callable[..., Any]) -> Callable[..., Any]:
    def fused(dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inv_std: Tensor, y: Tensor) -> Any:
        dy = aten.threshold_backward.default(dy, y, 0)
        return *backward(dy, x, scale, mean, inv_std), dy

    return fused


# Each work in PyTorch. In float64 it is the right answer: a test compares it with bnlab.reference.
FORMULAS: dict[str, Callable[..., Any]] = {
    "inference": _inference,
    "train": _train,
    "fused_train": _fused_train,
    "backward": _backward,
    "fused_backward": _after_relu(_backward),
}


class Operands:
    """One case's tensors, and each library's way of being called on them."""

    def __init__(self, case: BenchCase, device: str) -> None:
        self.case, self.pass_name = case, case.work.removeprefix("fused_")
        self.fused = case.work != self.pass_name
        generator = torch.Generator(device).manual_seed(0)
        noise = partial(random_tensor, case, device, generator)
        self.scale, self.bias, self.mean, self.var = (
            row + 0.5 for row in torch.rand(4, case.shape[1], generator=generator, device=device)
        )
        self.x = noise().add_(self.mean.view(-1, *[1] * (len(case.shape) - 2)))
        # dy is correlated with x, so that a dx which omits the mean and variance terms fails the check.
        self.dy = noise().add_(self.x, alpha=0.5) if self.pass_name == "backward" else self.x
        self.extra = [noise()] if self.fused else []  # the residual, or the forward's output
        if case.work == "fused_backward":
            self.extra[0].relu_()

    @cached_property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """The batch's mean and inv_std in float64."""
        return torch.native_batch_norm(self.x.double(), None, None, None, None, True, 0.1, EPS)[1:]

    def arguments(self, statistics: torch.dtype = torch.float32) -> list[Tensor]:
        if self.pass_name == "backward":
            return [self.dy, self.x, self.scale, *(s.to(statistics) for s in self.statistics), *self.extra]
        running = [self.mean, self.var] if self.pass_name == "inference" else []
        return [self.x, self.scale, self.bias, *running, *self.extra]

    def expected(self) -> Any:
        result = FORMULAS[self.case.work](*(a.double() for a in self.arguments(torch.float64)))
        return [result] if isinstance(result, Tensor) else result

    def strategy(self) -> str | None:
        two_passes = self.case.work in ("train", "backward")  # `explain` knows only the unfused works
        return functional.explain(self.pass_name, self.x).name if two_passes else None

    def ours(self, convert: Callable[[Tensor], Any], out: bool = False) -> TimedCall:
        arguments = [convert(a) for a in self.arguments(torch.float64)]
        options: dict[str, Any] = {"out": convert(torch.empty_like(self.x))} if out else {}
        if self.case.work == "fused_train":
            options |= {"residual": arguments.pop(), "activation": "relu"}
        elif self.fused:
            options |= {"y": arguments.pop(), "activation": "relu", "residual_grad": True}
        name = "batch_norm" if self.pass_name == "inference" else f"batch_norm_{self.pass_name}"
        return partial(getattr(bnlab, name), *arguments, **options)

    def eager(self) -> TimedCall:
        if self.pass_name == "inference":
            return partial(batch_norm, self.x, self.mean, self.var, self.scale, self.bias)
        if self.pass_name == "train":
            return partial(FORMULAS[self.case.work], *self.arguments())
        # What autograd would run after this forward, without autograd's own cost.
        _, mean, inv_std, reserve, index = aten._batch_norm_impl_index(
            self.x, self.scale, self.bias, None, None, True, 0.1, EPS, torch.backends.cudnn.enabled
        )
        dispatched = aten._batch_norm_impl_index_backward.default

        def backward(dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inv_std: Tensor) -> Any:
            return dispatched(index, x, dy, scale, None, None, mean, inv_std, True, EPS, _ALL, reserve)

        function = _after_relu(backward) if self.fused else backward
        return partial(function, self.dy, self.x, self.scale, mean, inv_std, *self.extra)

    def inductor(self) -> TimedCall:
        return partial(compiled(FORMULAS[self.case.work]), *self.arguments())

    def onnx(self, name: str) -> TimedCall:
        from onnx.helper import make_node

        from bnlab import peers
        from bnlab.peers.engines import make_model

        if self.pass_name not in peers.MODES[name] or self.case.dtype == "bfloat16":
            raise UnsupportedError(f"it has no {self.case.dtype} {self.pass_name}")
        rank, last, training = self.x.ndim, self.case.layout == "nhwc", self.pass_name == "train"
        stored = [to_numpy(t.movedim(1, -1) if last else t) for t in (self.x, *self.extra)]
        feeds = dict(zip(("x", "residual"), stored, strict=False))
        constants = {key: to_numpy(getattr(self, key)) for key in ("scale", "bias", "mean", "var")}
        nodes: list[Any] = []

        def then(op: str, *inputs: str, unused: tuple[str, ...] = (), **attributes: Any) -> None:
            nodes.append(
                make_node(
                    op,
                    [nodes[-1].output[0] if nodes else "x", *inputs],
                    [f"t{len(nodes)}", *unused],
                    **attributes,
                )
            )

        if last:  # ONNX has no channels-last BatchNormalization: this is what converters write
            then("Transpose", perm=[0, rank - 1, *range(1, rank - 1)])
        then("BatchNormalization", *constants, unused=("m", "v")[: 2 * training], training_mode=int(training))
        if last:
            then("Transpose", perm=[0, *range(2, rank), 1])
        if self.fused:
            then("Add", "residual")
            then("Relu")
        shapes = {key: array.shape for key, array in feeds.items()}
        run = engine(name, make_model(nodes, stored[0].dtype, shapes, nodes[-1].output[:1], constants), feeds)
        order = (0, rank - 1, *range(1, rank - 1))
        return partial(lambda: run()[0].transpose(order)) if last else run

    def cudnn(self, mode: str) -> TimedCall:
        from bnlab.peers import cudnn, cudnn_api

        if self.fused or (self.pass_name == "inference" and mode != "spatial"):
            raise UnsupportedError("bnlab's cuDNN binding has no such call")
        library, x = cudnn_api.load(), self.x
        last = self.case.layout == "nhwc"
        plan = cudnn.BatchNorm(
            library, x.shape, describe(x).dtype, mode=mode, channels_last=last, address=Tensor.data_ptr
        )
        if self.pass_name != "inference":
            plan.use_workspace(lambda size: x.new_empty(size, dtype=torch.uint8))

        def outputs(count: int) -> list[Tensor]:
            library.set_stream(torch.cuda.current_stream().cuda_stream)
            return [torch.empty_like(x), *(torch.empty_like(self.scale) for _ in range(count))]

        def inference(x: Tensor, *parameters: Tensor) -> Tensor:
            plan.inference(x, y := outputs(0)[0], *parameters)
            return y

        def train(x: Tensor, scale: Tensor, bias: Tensor) -> list[Tensor]:
            y, *saved = results = outputs(2)
            plan.train(x, y, scale, bias, *saved)
            return results

        def backward(dy: Tensor, x: Tensor, *parameters: Tensor) -> list[Tensor]:
            dx, *sums = results = outputs(2)
            plan.backward(dy, x, dx, *parameters, *sums)
            return results

        if self.pass_name == "backward":
            return partial(backward, self.dy, x, self.scale, *train(x, self.scale, self.bias)[1:])
        return partial(train if self.pass_name == "train" else inference, *self.arguments())


def contest(case: BenchCase, device: str) -> Contest:
    on = Operands(case, device)
    usual: Callable[[Tensor], Any] = to_numpy if device == "cpu" else Tensor.detach
    entries: dict[str, Callable[[], TimedCall]] = {
        "bnlab": partial(on.ours, usual),
        "bnlab-out": partial(on.ours, usual, out=True),
        "torch": on.eager,
        "torch.compile": on.inductor,
    }
    if device == "cpu":
        entries["bnlab-torch"] = partial(on.ours, Tensor.detach)
        entries |= {name: partial(on.onnx, name) for name in ("onnxruntime", "openvino")}
    else:
        entries["cudnn"] = partial(on.cudnn, "spatial")
        entries["cudnn-persistent"] = partial(on.cudnn, "spatial_persistent")
    return Contest(on.expected, entries, on.strategy)
