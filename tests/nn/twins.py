"""Runs a model with PyTorch's layers and its twin with bnlab's on the same data, and compares all they do."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="bnlab.nn needs PyTorch")

import bnlab.nn  # noqa: E402

SHAPE = (4, 3, 5, 6)
KERNEL_NODE = "BnlabBatchNormBackward"


class Unfused(torch.nn.BatchNorm2d):
    """What BatchNormAct2d must equal."""

    def forward(self, x, residual=None):
        y = super().forward(x)
        return torch.relu(y if residual is None else y + residual)


def scramble(model):
    """Move every BN off its initial state, in which a dropped parameter changes nothing."""
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point() and tensor.dim() == 1:
            tensor.normal_()
    return model


def twins(stock):
    return scramble(stock), bnlab.nn.convert(copy.deepcopy(stock))


def fused_twins(**options):
    stock, ours = scramble(Unfused(3, **options)), bnlab.nn.BatchNormAct2d(3, **options)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def small_cnn():
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(48, 5, bias=False),
        nn.BatchNorm1d(5),
    )


def batch(shape=SHAPE, **options):
    return torch.randn(shape, **options) * 2 + 1


def step(model, *inputs, call=None):
    """One forward and backward pass: the output, every gradient and the state after it."""
    model.zero_grad()
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = (model if call is None else call)(*inputs)
    y.backward(torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype))
    return {
        "y": y.detach().clone(),
        **{f"input {i} grad": x.grad for i, x in enumerate(inputs)},
        **{f"{name} grad": p.grad for name, p in model.named_parameters()},
        **copy.deepcopy(model.state_dict()),
    }


def assert_same(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_steps(stock, ours, *inputs, call=None, tolerance=2e-5):
    """Two training steps, then one in eval mode."""
    for i, training in enumerate([True, True, False]):
        moved = [x + i for x in inputs]
        expected = step(stock.train(training), *moved)
        assert_same(step(ours.train(training), *moved, call=call), expected, tolerance)
