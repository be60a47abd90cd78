"""The layers under each of PyTorch's compilers, tracers and transforms."""

import onnx
import pytest

import bnlab
from bnlab import peers
from tests.nn.twins import (
    KERNEL_NODE,
    Unfused,
    assert_same,
    assert_same_steps,
    batch,
    fused_twins,
    small_cnn,
    step,
    torch,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(model, **options):
    """The model compiled with no graph break, and a list that fills with the graphs' text."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(model, fullgraph=True, backend=backend, **options), graphs


@pytest.mark.parametrize(
    "make",
    [
        lambda: twins(torch.nn.BatchNorm2d(3, momentum=None)),
        lambda: twins(torch.nn.BatchNorm2d(3, affine=False, track_running_stats=False)),
        lambda: twins(torch.nn.SyncBatchNorm(3)),
        lambda: twins(Unfused(3)),
    ],
    ids=["cumulative", "bare", "sync", "subclass"],
)
def test_compile_keeps_our_kernels_in_one_graph(make, device):
    stock, ours = (layer.to(device) for layer in make())
    call, graphs = compiled(ours)
    assert_same_steps(stock, ours, batch(device=device), call=call)
    assert graphs
    assert all("bnlab.batch_norm" in graph for graph in graphs)


def test_compile_a_fused_layer_with_dynamic_sizes(device):
    stock, ours = fused_twins(device=device)
    call, graphs = compiled(ours, dynamic=True)
    counts = []
    for shape in (4, 3, 5, 6), (7, 3, 2, 9):
        x, residual = batch(shape, device=device), batch(shape, device=device)
        assert_same(step(ours, x, residual, call=call), step(stock, x, residual))
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0


def test_inductor(device):
    stock, ours = twins(torch.nn.BatchNorm2d(3, device=device))
    x = batch(device=device).contiguous(memory_format=torch.channels_last)
    assert_same(step(ours, x, call=torch.compile(ours, fullgraph=True)), step(stock, x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_operators_results_are_as_declared(layout, device):
    ops = bnlab.nn.operators
    x, dy = batch(device=device).contiguous(memory_format=layout), batch(device=device)
    weight = torch.randn(3, device=device)
    mean, var = ops.moments(x)
    for operator, *arguments in [
        (ops.batch_norm, x, weight, weight, dy, 1e-5, "relu", mean.float(), var.float()),
        (ops.batch_norm_train, x, weight, weight, dy, 1e-5, "relu"),
        (ops.batch_norm_backward, x, True, dy, weight, mean, var, x, True, "relu"),
        (ops.moments, x),
        (ops.gradient_sums, x, dy, mean, var),
        (ops.input_gradient, x, dy, weight, mean, var, torch.stack([mean, var])),
    ]:
        results = torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_holds_stock_operators(strict):
    stock, ours = (model.eval() for model in twins(small_cnn()))
    x = batch()
    program = torch.export.export(ours, (x,), strict=strict)
    assert program.graph_module.code.count("aten.batch_norm") == 2
    assert_same(program.module()(x), stock(x))


@pytest.mark.parametrize("opset", [None, 13])
def test_onnx_export_writes_standard_nodes(opset, tmp_path):
    model = small_cnn()
    model[1].eps = 0.01
    model[2] = bnlab.nn.BatchNormAct2d(4)
    stock, ours = (m.eval() for m in twins(model))
    x = batch()
    path = bnlab.export(ours, x, tmp_path / "model.onnx", opset=opset)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert [node.op_type for node in nodes].count("BatchNormalization") == 3
    (y,) = peers.session("onnxruntime", onnx.load(path))({"X": x.numpy()})
    assert_same(torch.from_numpy(y), stock(x))


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=torchscript),
        pytest.param(lambda model, x: torch.jit.script(model), marks=torchscript),
        pytest.param(lambda model, x: torch.jit.script(torch.fx.symbolic_trace(model)), marks=torchscript),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.fx.experimental.proxy_tensor.make_fx(model)(x),
    ],
    ids=["jit.trace", "jit.script", "symbolic_trace, then jit.script", "symbolic_trace", "make_fx"],
)
def test_a_recorded_model_computes_on_new_input(record):
    model = small_cnn()
    model[2] = bnlab.nn.BatchNormAct2d(4)
    stock, ours = (m.eval() for m in twins(model))
    x = batch()
    assert_same(record(ours, batch())(x), stock(x))


def test_per_sample_gradients_by_torch_func():
    def per_sample(layer):
        def loss(parameters, sample):
            return torch.func.functional_call(layer.eval(), parameters, sample[None]).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(layer.named_parameters()), x)

    x = batch()
    assert_same(*map(per_sample, twins(torch.nn.BatchNorm2d(3))))


def test_forward_mode():
    dual = torch.autograd.forward_ad
    x, tangent = batch(), batch()
    with dual.dual_level():
        stock, ours = (
            dual.unpack_dual(m(dual.make_dual(x, tangent))) for m in twins(torch.nn.BatchNorm2d(3))
        )
        assert_same(ours.tangent, stock.tangent)


def test_a_tensor_subclass_stays_one():
    class Tagged(torch.Tensor):
        pass

    assert type(bnlab.nn.BatchNorm2d(3)(batch().as_subclass(Tagged))) is Tagged


@pytest.mark.parametrize("shape", [(2, 3, 11, 2), (8, 3, 250, 250)])
def test_a_default_device_changes_nothing(shape):
    stock, ours = twins(torch.nn.BatchNorm2d(3))
    x = batch(shape)
    with torch.device("meta"):
        y = ours(x)
    assert y.grad_fn.name() == KERNEL_NODE
    assert_same(y, stock(x))


@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_functions_and_models_run_inside_compiled_code(kind, tmp_path):
    model = bnlab.compile(bnlab.export(torch.nn.BatchNorm1d(3).eval(), batch((2, 3)), tmp_path / "bn.onnx"))

    def both(x):
        return model(bnlab.batch_norm_train(x * 2, None, None)[0]) + 1

    compiled = torch.compile(both, backend="eager")
    for rows in (11, 13):
        x = kind(batch((rows, 3)))
        assert_same(compiled(x), both(x), 0)
