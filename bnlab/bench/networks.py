"""The contests of whole networks, and of the training layer under autograd."""

import copy
import itertools
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import bnlab
from bnlab.bench.cases import BenchCase
from bnlab.bench.contest import Contest, TimedCall, compiled, engine, random_tensor
from bnlab.zoo.models import marabou_linear_bn_linear


def mlp(widths: tuple[int, ...] = (16, 64, 32, 32, 5)) -> nn.Module:
    """Linear, BN and ReLU for each hidden width, with seeded weights and statistics."""
    layers: list[nn.Module] = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for before, after in itertools.pairwise(widths):
            layers += [nn.Linear(before, after), norm := nn.BatchNorm1d(after), nn.ReLU()]
            for name, tensor in norm.state_dict().items():
                if tensor.ndim:
                    tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return nn.Sequential(*layers[:-2]).eval()


@cache
def _exported(work: str, width: int) -> tuple[nn.Module, Any]:
    import onnx

    module = mlp() if work == "mlp" else marabou_linear_bn_linear()
    with tempfile.TemporaryDirectory() as folder:
        return module, onnx.load(bnlab.export(module, torch.ones(2, width), Path(folder, "model.onnx")))


def network(case: BenchCase, device: str) -> Contest:
    original, proto = _exported(case.work, case.shape[1])
    module = copy.deepcopy(original).to(device)
    x = random_tensor(case, device, torch.Generator(device).manual_seed(0))
    entries = {
        "bnlab": lambda: partial(bnlab.compile(proto), x.numpy() if device == "cpu" else x),
        "torch": lambda: partial(module, x),
        "torch.compile": lambda: partial(compiled(module), x),
    }
    if device == "cpu":
        entries["bnlab-torch"] = lambda: partial(bnlab.compile(proto), x)
        feeds = {proto.graph.input[0].name: x.numpy()}
        entries |= {name: partial(engine, name, proto, feeds) for name in ("onnxruntime", "openvino")}
    return Contest(lambda: [copy.deepcopy(module).double()(x.double())], entries)


def _step(module: nn.Module, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        y = module(x)
    return y.detach(), *torch.autograd.grad(y, (x, module.weight, module.bias), dy)  # type: ignore[arg-type]


def layer(case: BenchCase, device: str) -> Contest:
    generator = torch.Generator(device).manual_seed(0)
    x = random_tensor(case, device, generator).add_(1)
    dy = random_tensor(case, device, generator).add_(x, alpha=0.5)

    def step(library: Any, wide: bool = False) -> TimedCall:
        module = getattr(library, f"BatchNorm{max(1, x.ndim - 2)}d")(case.shape[1]).to(device)
        module, data, gradient = (module.double(), x.double(), dy.double()) if wide else (module, x, dy)
        return partial(_step, module, data.detach().requires_grad_(), gradient)

    return Contest(
        lambda: step(nn, wide=True)(), {"bnlab": lambda: step(bnlab.nn), "torch": lambda: step(nn)}
    )


class _Copy(torch.autograd.Function):
    """Has BN's minimum memory traffic, into preallocated results, and none of its arithmetic."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, results: list[Tensor]) -> Tensor:
        ctx.results = results
        ctx.save_for_backward(x, weight)
        return results[0].copy_(x).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, _), (_, dx, dscale, dbias) = ctx.saved_tensors, ctx.results
        bits = getattr(torch, f"int{8 * x.element_size()}")  # XOR, since adding 16-bit floats converts them
        torch.bitwise_xor(x.view(bits), dy.view(bits), out=dx.view(bits))
        return dx, dscale, dbias, None


class _CopyLayer(nn.BatchNorm1d):
    results: list[Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return super(torch.autograd.Function, _Copy).apply(input, self.weight, self.bias, self.results)


def copying_layer(case: BenchCase) -> TimedCall:
    """A lower bound on the time of any layer written in Python: only autograd and the memory traffic."""
    x, dy = (random_tensor(case, "cpu", torch.Generator().manual_seed(0)) for _ in range(2))
    module = _CopyLayer(case.shape[1])
    module.results = [torch.empty_like(each) for each in (x, x, module.weight, module.bias)]
    return partial(_step, module, x.requires_grad_(), dy)
