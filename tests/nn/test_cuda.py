"""What only a GPU has: streams, CUDA graphs, float16 autocast and NCCL."""

import pytest

import bnlab
from tests.nn.twins import assert_same, assert_same_steps, batch, step, torch, twins

pytestmark = pytest.mark.gpu

SHAPES = [(4, 3, 5, 6), (64, 3, 96, 96)]  # a channel that stays on chip, and one that is split


def close_in_scale(actual, expected):
    """Stale data gives errors of the values' own size; two float32 sums of 600000 terms differ far less."""
    for name, value in expected.items():
        assert (actual[name] - value).abs().max() <= 2e-3 * max(1, value.abs().max()), name


@pytest.mark.parametrize("shape", SHAPES)
def test_kernels_run_on_the_current_stream(shape):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device="cuda"))
    data = batch(shape, device="cuda")
    for layer in stock, ours:  # compile first, or the delay below would be over before the launch
        step(layer, data)
    expected = step(stock, data)
    x = torch.zeros_like(data)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        x.copy_(data)  # a kernel on any other stream would still see zeros
        actual = step(ours, x)
    torch.cuda.synchronize()
    close_in_scale(actual, expected)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_cuda_graph_replays_both_passes(shape, layout):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device="cuda"))
    first, second, third = (batch(shape, device="cuda").contiguous(memory_format=layout) for _ in range(3))
    graphed = torch.cuda.make_graphed_callables(ours, (first.requires_grad_(),))
    ours.load_state_dict(stock.state_dict())
    for x in second, third:
        close_in_scale(step(ours, x, call=graphed), step(stock, x))


def test_a_step_never_waits_for_the_gpu():
    layer, x = bnlab.nn.BatchNorm2d(3, device="cuda"), batch(device="cuda").requires_grad_()
    layer(x).sum().backward()
    torch.cuda._sleep(2_000_000_000)
    layer(x).sum().backward()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_float16_autocast():
    stock, ours = twins(torch.nn.BatchNorm2d(3, device="cuda"))
    with torch.autocast("cuda", torch.float16):
        assert_same_steps(stock, ours, batch(device="cuda").half(), tolerance=2**-9)


def test_a_layer_left_on_the_cpu_is_named():
    with pytest.raises(bnlab.BnlabError, match="same device"):
        bnlab.nn.BatchNorm2d(3)(batch(device="cuda"))


def test_the_collectives_run_on_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    # A group of one would skip the collectives, and NCCL allows one process per GPU.
    monkeypatch.setattr(bnlab.nn.sync, "has_peers", lambda group: True)
    stock, ours = twins(torch.nn.SyncBatchNorm(3, device="cuda"))
    x = batch(device="cuda")
    torch.distributed.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert_same(step(ours, x), step(stock, x))
        assert ours(x).grad_fn.name() == "BnlabSyncBatchNormBackward"
        ours.load_state_dict(stock.state_dict())
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        assert_same(step(ours, x, call=compiled), step(stock, x))
    finally:
        torch.distributed.destroy_process_group()
