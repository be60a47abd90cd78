import copy
import inspect
import io
import pickle

import pytest

import bnlab
from tests.nn.twins import (
    KERNEL_NODE,
    SHAPE,
    assert_same,
    assert_same_steps,
    batch,
    fused_twins,
    scramble,
    step,
    torch,
    twins,
)

RANKS = [
    ("BatchNorm1d", (7, 3)),
    ("BatchNorm1d", (4, 3, 5)),
    ("BatchNorm2d", SHAPE),
    ("BatchNorm3d", (2, 3, 2, 3, 4)),
    ("SyncBatchNorm", SHAPE),
]
OPTIONS = [
    {"momentum": None},
    {"momentum": 0.7, "eps": 0.1},
    {"affine": False},
    {"track_running_stats": False},
    {"affine": False, "track_running_stats": False},
]


@pytest.mark.parametrize(("name", "shape"), RANKS)
def test_a_layer_is_pytorchs_but_for_its_kernels(name, shape, device):
    stock, ours = (getattr(library, name)(3, device=device) for library in (torch.nn, bnlab.nn))
    assert repr(ours) == repr(stock)
    assert_same(ours.state_dict(), stock.state_dict(), 0)
    ours.load_state_dict(scramble(stock).state_dict())
    assert_same_steps(stock, ours, batch(shape, device=device))
    assert ours(batch(shape, device=device)).grad_fn.name() == KERNEL_NODE


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_constructor_options(options, device):
    assert_same_steps(*twins(torch.nn.BatchNorm2d(3, **options, device=device)), batch(device=device))


@pytest.mark.skipif(
    "bias" not in inspect.signature(torch.nn.BatchNorm2d).parameters, reason="this PyTorch has no bias="
)
def test_weight_without_bias():
    assert_same_steps(torch.nn.BatchNorm2d(3, bias=False), bnlab.nn.BatchNorm2d(3, bias=False), batch())


@pytest.mark.parametrize(
    "changes",
    [
        {"track_running_stats": False},
        {"running_mean": None, "running_var": None},
        {"num_batches_tracked": None, "momentum": None},
        {"momentum": 0},
        {"momentum": 1},
    ],
    ids=str,
)
def test_attributes_changed_after_construction(changes):
    layers = twins(torch.nn.BatchNorm2d(3))
    for layer in layers:
        for name, value in changes.items():
            setattr(layer, name, value)
    assert_same_steps(*layers, batch())


def test_without_running_statistics_eval_uses_the_batch(device):
    x = torch.tensor([[1.0], [3.0]], device=device)
    untracked = bnlab.nn.BatchNorm1d(1, track_running_stats=False, device=device).eval()
    assert untracked(x).flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)
    assert bnlab.nn.BatchNorm1d(1, device=device).eval()(x).flatten().tolist() == pytest.approx([1, 3], 1e-4)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.contiguous(memory_format=torch.channels_last)[:, :, ::2],
        lambda x: x[:, :, 1:, ::2],
        lambda x: x.transpose(2, 3),
        lambda x: x[:1].expand(SHAPE),
    ],
    ids=["channels_last", "sliced channels_last", "sliced", "transposed", "expanded"],
)
def test_the_output_has_pytorchs_layout(view):
    stock, ours = twins(torch.nn.BatchNorm2d(3))
    x = view(batch())
    assert_same(step(ours, x), step(stock, x))
    assert ours(x).stride() == stock(x).stride()


def test_channels_last_is_kept_in_both_directions(device):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device))
    x = batch(device=device).contiguous(memory_format=torch.channels_last)
    assert_same_steps(stock, ours, x)
    y = ours.train()(x.requires_grad_())
    assert y.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()
    assert y.stride() == torch.autograd.grad(y.sum(), x)[0].stride() == x.stride()


def test_autocast_keeps_the_state_in_float32(device):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device))
    # The judge works in float32 on the same values: PyTorch's bfloat16 gradients are rough on a GPU.
    stock.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    stock.register_forward_hook(lambda _, inputs, y: y.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        assert_same_steps(stock, ours, batch(device=device).bfloat16(), tolerance=2**-6)
        assert ours(batch(device=device)).dtype == torch.float32
    assert_same(ours.state_dict(), stock.state_dict())


def test_a_layer_cast_to_half_precision(device):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device, dtype=torch.bfloat16))
    x = batch(device=device).bfloat16()
    actual, expected = step(ours, x), step(stock.double(), x.double(), call=lambda x: stock(x).bfloat16())
    assert {t.dtype for t in actual.values()} == {torch.bfloat16, torch.int64}
    torch.testing.assert_close(actual, expected, rtol=2**-8, atol=1e-5, check_dtype=False)


def test_exact_far_from_zero(device):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device))
    x = batch(device=device) + 1e4
    actual, expected = step(ours, x), step(stock.double(), x.double())
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_an_empty_batch_leaves_the_statistics(device):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device))
    assert_same_steps(stock, ours, batch((0, 3, 2, 2), device=device), tolerance=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_without_gradients(mode, training, device):
    stock, ours = (layer.train(training) for layer in twins(torch.nn.BatchNorm2d(3, device=device)))
    with mode():
        x = batch(device=device)
        y = ours(x)
        assert_same((y, ours.state_dict()), (stock(x), stock.state_dict()))
    assert not y.requires_grad


@pytest.mark.parametrize("residual", [False, True])
def test_fused_layer(residual, device):
    inputs = [batch(device=device) for _ in range(1 + residual)]
    stock, ours = fused_twins(device=device)
    assert_same_steps(stock, ours, *inputs)
    assert ours(*inputs).grad_fn.name() == KERNEL_NODE


def test_fused_layer_without_activation():
    stock, ours = torch.nn.BatchNorm2d(3), bnlab.nn.BatchNormAct2d(3, activation=None)
    x, residual = batch(), batch()
    assert_same(step(ours, x, residual), step(stock, x, residual, call=lambda x, r: stock(x) + r))
    with pytest.raises(bnlab.BnlabError, match=r"gelu.*relu"):
        bnlab.nn.BatchNormAct2d(3, activation="gelu")


def test_a_residual_broadcasts_and_promotes_as_an_addition_would():
    assert_same_steps(*fused_twins(), batch(), batch((3, 1, 1)))
    assert_same_steps(*fused_twins(), batch(), batch().double())


def save_and_load(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), save_and_load])
def test_a_used_layer_can_be_copied(clone):
    _, layer = fused_twins()
    step(layer, batch())
    other = clone(layer)
    assert type(other) is type(layer)
    assert other.running_mean.data_ptr() != layer.running_mean.data_ptr()
    assert_same_steps(layer, other, batch(), tolerance=0)


def test_a_checkpoint_from_before_num_batches_tracked_loads():
    state = scramble(torch.nn.BatchNorm2d(3)).state_dict()
    layer = bnlab.nn.BatchNorm2d(3)
    layer.load_state_dict({key: value for key, value in state.items() if key != "num_batches_tracked"})
    assert_same(layer.state_dict(), state, 0)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 3, 4), "expected 4D input"),
        (torch.ones(1, 3, 1, 1), "Expected more than 1 value per channel when training"),
        (torch.ones(2, 5, 2, 2), r"BatchNorm2d\(3\).*5"),
        (torch.ones(SHAPE, dtype=torch.float64), "float64.*float32"),
        (torch.ones(SHAPE, dtype=torch.int64), "int64"),
    ],
)
def test_errors_are_both_pytorchs_and_bnlabs(x, message):
    stock, ours = twins(torch.nn.BatchNorm2d(3))
    with pytest.raises((ValueError, RuntimeError)) as expected:
        stock(x)
    with pytest.raises(bnlab.BnlabError, match=message) as actual:
        ours(x)
    assert isinstance(actual.value, ValueError if expected.type is ValueError else RuntimeError)
    assert torch.equal(ours.running_mean, stock.running_mean)


def test_other_bad_input():
    with pytest.raises(bnlab.BnlabError, match="as_tensor"):
        bnlab.nn.BatchNorm2d(3)(batch().numpy())
    with pytest.raises(bnlab.BnlabError, match="eps must be positive"):
        bnlab.nn.BatchNorm2d(3, eps=0)(batch())
    with pytest.raises(bnlab.BnlabError, match="same device"):
        bnlab.nn.BatchNorm2d(3, device="meta")(batch())


def test_one_value_per_channel_is_fine_in_eval_mode():
    stock, ours = (layer.eval() for layer in twins(torch.nn.BatchNorm2d(3)))
    x = batch((1, 3, 1, 1))
    assert_same(step(ours, x), step(stock, x))


@pytest.mark.parametrize("part", [(slice(None), slice(3)), (slice(None), slice(3), slice(1, None))])
def test_a_slice_of_channels_last_stays_channels_last(part):
    stock, ours = twins(torch.nn.BatchNorm2d(3))
    x = batch((4, 6, 5, 6)).contiguous(memory_format=torch.channels_last)[part]
    assert ours(x).stride() == stock(x).stride()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(x).stride() == stock(x).stride()
