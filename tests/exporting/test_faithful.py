"""A file computes what its module does, for other data and other batches, or it is not written."""

import numpy as np
import pytest

import bnlab
from tests.exporting.test_export import Calls, by_onnxruntime, nn, torch, trained


def through_a_view(y):
    y.view(-1).clamp_(min=0)
    y.view(-1, 3, 1)[:, 0] = 7
    return y


def through_data(y):
    y.data.mul_(2)
    y.data = y.data.clamp(max=3)
    return y / y.data.abs().max()


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gains", torch.tensor([0.0, 2.5]))

    def forward(self, y):
        for gain in self.gains:
            y = y * gain.item() if gain else y + 1
        return y


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(3))

    def forward(self, y):
        return y - self.seen.lerp_(y.mean(0), 0.01)


def row_by_row(y):
    out = torch.zeros_like(y)
    for i in range(y.size(0)):
        out[i] = y[i]
    return out


def by_way_of_a_view(y):
    flag = torch.zeros(2)
    flag[:1].copy_(y.max())
    return y if flag[0] < 100 else -y


def after_bn(last):
    return nn.Sequential(
        trained(nn.BatchNorm1d(3)), last if isinstance(last, nn.Module) else Calls(last)
    ).eval()


@pytest.mark.parametrize("last", [through_a_view, through_data, Flagged()], ids=["view", "data", "flags"])
def test_what_a_tracer_would_miss_is_in_the_file(last, tmp_path):
    model, x = after_bn(last), 5 * torch.randn(9, 3)
    path = bnlab.export(model, torch.randn(4, 3), tmp_path / "m.onnx")
    with torch.no_grad():
        np.testing.assert_allclose(by_onnxruntime(path, x), model(x), atol=1e-5)


def exporting():
    return torch.compiler.is_exporting()


REFUSED = {
    "loop": (row_by_row, r"batch size.*test_faithful\.py.*for i in range.*dynamic_batch=False"),
    "len": (lambda y: y.view(len(y), -1), r"batch size.*len\(y\)"),
    "large batch": (lambda y: -y if y.shape[0] > 500 else y, r"batch size.*batch <= 500"),
    "one rare batch": (lambda y: -y if y.shape[0] == 77 else y, r"batch size.*77"),
    "odd batch": (lambda y: -y if y.shape[0] % 2 else y, "batch size"),
    "batch of one": (lambda y: -y if y.shape[0] == 1 else y, "branches on the batch size"),
    "chunks": (lambda y: torch.cat([part - part.mean(0) for part in y.split(8)]), "batch size"),
    "fixed batch": (lambda y: y.view(4, 3), r"fails on a batch of 5.*dynamic_batch=False"),
    "numpy size": (lambda y: y / np.sqrt(y.shape[0]), r"np\.sqrt.*dynamic_batch=False"),
    "numpy data": (lambda y: torch.from_numpy(y.numpy() + 1), r"can't trace.*y\.numpy"),
    "data": (lambda y: y / 255 if y.max() > 100 else y, r"values of its input.*y\.max"),
    "data by way of a view": (by_way_of_a_view, "values of its input"),
    "state": (Averaging(), "called again"),
    "numpy's randomness": (lambda y: y * np.random.default_rng().uniform(1, 1e9), "called again"),
    "a slight change": (lambda y: y * (1.001 if exporting() else 1), r"differs.*on the example: Y\["),
    "beside a huge value": (
        lambda y: torch.cat([y * 0 - 1e9, y + (0.01 if exporting() else 0)], 1),
        "differs",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_would_differ_is_refused_with_the_cause(name, tmp_path):
    last, cause = REFUSED[name]
    with pytest.raises(bnlab.BnlabError, match=f"(?s){cause}"):
        bnlab.export(after_bn(last), torch.randn(4, 3), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_placeholder_example_hides_nothing(tmp_path):
    model = Calls(lambda x: x if exporting() else x.relu()).eval()
    with pytest.raises(bnlab.BnlabError, match="on fresh data"):
        bnlab.export(model, torch.zeros(4, 3), tmp_path / "m.onnx")


def test_with_a_fixed_batch_a_loop_is_right(tmp_path):
    model, x = after_bn(row_by_row), torch.randn(4, 3)
    path = bnlab.export(model, -x, tmp_path / "m.onnx", dynamic_batch=False)
    np.testing.assert_allclose(by_onnxruntime(path, x), model(x).detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_rounding_is_no_difference_even_where_terms_cancel(dtype, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8, momentum=1), nn.Flatten(), nn.Linear(48, 5))
    x = torch.randn(16, 8, 8) + 0.01 / max(torch.finfo(dtype).eps, 1e-7)
    model(x)
    path = bnlab.export(model.eval().to(dtype), x.to(dtype), tmp_path / "m.onnx", opset=22)
    assert path.exists()
