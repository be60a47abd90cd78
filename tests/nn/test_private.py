"""A PyTorch that lacks the private names in bnlab.torch_private gives the same results."""

import importlib.util
import re
from functools import reduce
from pathlib import Path

import pytest

import bnlab
from tests.nn.twins import assert_same, assert_same_steps, batch, torch, twins

PACKAGE = Path(bnlab.__file__).parent
NAMES = re.findall(r'_private\("([\w.]+)"', (PACKAGE / "torch_private.py").read_text())


def test_no_other_module_names_one():
    private = re.compile(r"\btorch(?:\.\w+)*(?:\._| import _)[a-zA-Z]")
    users = {path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert users == {"torch_private.py"}


@pytest.fixture(params=NAMES)
def _dropped(request, monkeypatch):
    """The name is gone while the module looks for it. PyTorch itself needs it back."""
    spec = importlib.util.find_spec("bnlab.torch_private")
    without = importlib.util.module_from_spec(spec)
    *owners, name = request.param.split(".")
    with monkeypatch.context() as briefly:
        briefly.delattr(reduce(getattr, owners, torch), name, raising=False)
        spec.loader.exec_module(without)
    for key, value in vars(without).items():
        if not key.startswith("__") and getattr(value, "__globals__", None) is not vars(without):
            monkeypatch.setattr(bnlab.torch_private, key, value)


@pytest.mark.usefixtures("_dropped")
def test_the_layers_do_without(request):
    width = 64 + NAMES.index(request.node.callspec.params["_dropped"])  # new shapes, so new calls
    for shape in (2, 3, 2, width), (8, 3, 180, width):
        stock, ours = twins(torch.nn.BatchNorm2d(3))
        x = batch(shape)
        assert_same_steps(stock, ours, x, tolerance=1e-4)
        assert_same(ours.eval()(torch._neg_view(x)), stock.eval()(-x), 1e-4)
    x = batch()
    assert_same(*(torch.func.jvp(layer, (x,), (x,))[1] for layer in (ours, stock)), 1e-4)
    assert_same(torch.fx.experimental.proxy_tensor.make_fx(ours)(batch())(x), stock(x), 1e-4)
