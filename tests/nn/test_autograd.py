import pytest

import bnlab
from tests.nn.twins import assert_same, assert_same_steps, batch, fused_twins, small_cnn, step, torch, twins


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fused", [False, True])
def test_first_and_second_derivatives_match_finite_differences(training, fused):
    kind = bnlab.nn.BatchNormAct2d if fused else bnlab.nn.BatchNorm2d
    layer = kind(2, dtype=torch.float64).train(training)
    shapes = [(2,), (2,)] + [(2, 2, 1, 3)] * (1 + fused)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def call(weight, bias, *tensors):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, tensors)

    assert torch.autograd.gradcheck(call, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, inputs)


def test_a_gradient_penalty_matches_pytorch(device):
    def penalty(layer):
        def call(x):
            (dx,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
            return dx.square()

        return call

    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device))
    x = batch(device=device)
    assert_same(step(ours, x, call=penalty(ours)), step(stock, x, call=penalty(stock)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(4, 3, 5, 6), (8, 3, 256, 256)])
def test_the_output_can_be_changed_in_place(layout, shape, device):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device))
    x = batch(shape, device=device).contiguous(memory_format=layout)
    actual = step(ours, x, call=lambda x: ours(x).mul_(2).add_(x))
    expected = step(stock.double(), x.double(), call=lambda x: stock(x) * 2 + x)
    assert_same(actual["input 0 grad"], expected["input 0 grad"].float())


def test_changing_the_input_in_place_is_caught():
    x = batch()
    y = bnlab.nn.BatchNorm2d(3)(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("frozen", [["weight"], ["bias"], ["weight", "bias"]], ids=str)
def test_frozen_parameters(frozen):
    layers = twins(torch.nn.BatchNorm2d(3))
    for layer in layers:
        for name in frozen:
            getattr(layer, name).requires_grad_(False)
    assert_same_steps(*layers, batch())


def test_an_input_that_needs_no_gradient(device):
    x = batch(device=device)
    for stock, ours in twins(torch.nn.BatchNorm2d(3, device=device)), fused_twins(device=device):
        assert_same(step(ours, call=lambda m=ours: m(x)), step(stock, call=lambda m=stock: m(x)))


@pytest.mark.parametrize(
    "loss",
    [lambda y: y.sum(), lambda y: y.mean((2, 3)).square(), lambda y: y.transpose(0, 3).exp(), torch.sgn],
    ids=["stride 0", "partly broadcast", "transposed", "zeros with no memory"],
)
def test_any_gradient_that_autograd_hands_over(loss, device):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device))
    x = batch(device=device)
    assert_same(*(step(m, x, call=lambda x, m=m: loss(m(x))) for m in (ours, stock)), 1e-4)


def test_two_forward_passes_before_one_backward_twice():
    found = []
    x, other = batch(), batch()
    for layer in twins(torch.nn.BatchNorm2d(3)):
        loss = (layer(x) * layer(other)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        found.append((layer.weight.grad, layer.bias.grad))
    assert_same(*found, 1e-4)


def test_an_eval_gradient_uses_the_statistics_of_its_forward_pass():
    layer = bnlab.nn.BatchNorm2d(3).eval()
    x = batch().requires_grad_()
    y = layer(x)
    layer.train()(batch() * 100)
    y.sum().backward()
    assert_same(x.grad, torch.ones_like(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    from torch.utils.checkpoint import checkpoint

    x = batch(device=device)
    stock, ours = (
        step(m, x, call=lambda x, m=m: checkpoint(m, x, use_reentrant=reentrant))
        for m in twins(small_cnn().to(device, torch.float32))
    )
    assert_same(ours, stock, 2e-4)


def test_training_follows_pytorchs_losses(device):
    x, labels = batch((16, 3, 5, 6), device=device), torch.randint(5, (16,), device=device)
    curves = []
    for model in twins(small_cnn().to(device)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        curves.append([])
        for _ in range(10):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    assert curves[1] == pytest.approx(curves[0], abs=1e-4)
    assert curves[1][-1] < curves[1][0] - 0.2
