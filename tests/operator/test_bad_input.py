"""Bad input gets a BnlabError that names the argument, and changes nothing."""

import numpy as np
import pytest

import bnlab
from tests.operator.judge import F32, F64, Problem

SHAPE = (4, 3, 2, 2)
X, THREE = np.ones(SHAPE, F32), np.ones(3, F32)
GOOD = {
    "batch_norm": {"x": X, "scale": THREE, "bias": THREE, "mean": THREE, "var": THREE},
    "batch_norm_train": {"x": X, "scale": THREE, "bias": THREE},
    "batch_norm_backward": {"dy": X, "x": X, "scale": THREE, "mean": np.ones(3), "inv_std": np.ones(3)},
    "update_running": {
        **dict.fromkeys(["running_mean", "running_var", "mean", "var"], THREE),
        **{"count": 8, "momentum": 0.1, "convention": "pytorch"},
    },
}
ANY_PASS = [
    ({"x": X.astype(np.int32)}, "int32"),
    ({"x": X.astype(np.complex64)}, "complex64"),
    ({"x": None}, r"\bx\b"),
    ({"x": "x.npy"}, r"\bx\b"),
    ({"x": np.array(1, F32)}, r"\bx\b"),
    ({"scale": np.ones(4, F32)}, "scale"),
    ({"scale": np.ones((3, 3), F32)}, "scale"),
    ({"scale": np.ones(3, np.int64)}, "scale"),
    ({"channel_axis": 4}, "channel_axis"),
    ({"channel_axis": -5}, "channel_axis"),
    ({"channel_axis": 1.5}, "channel_axis"),
    ({"channel_axis": -1}, "channel"),
    ({"activation": "swishy"}, "swishy"),
    ({"backend": "tpu"}, "tpu.*cpu"),
    ({"strategy": "fastest"}, "fastest"),
    ({"out": np.ones((4, 3, 2), F32)}, "out"),
    ({"out": np.ones(SHAPE, F64)}, "out"),
    ({"out": np.broadcast_to(X.copy(), SHAPE)}, "out"),
    ({"out": X.tolist()}, "out"),
]
FORWARD = [
    ({"bias": np.ones(2, F32)}, "bias"),
    ({"residual": np.ones((4, 3, 2, 3), F32)}, "residual"),
    ({"eps": -1.0}, "eps"),
    ({"eps": float("nan")}, "eps"),
    ({"eps": "1e-5"}, "eps"),
    ({"eps": None}, "eps"),
]
BAD = {
    "batch_norm": [*ANY_PASS, *FORWARD, ({"mean": None}, "mean"), ({"var": np.ones(1, F32)}, "var")],
    "batch_norm_train": [
        *ANY_PASS,
        *FORWARD,
        ({"running": (THREE.copy(), np.ones(4, F32))}, "running"),
        ({"running": (THREE.copy(), None)}, "running"),
        ({"running": (THREE.copy(),)}, "running"),
        ({"running": (THREE.copy(), np.broadcast_to(THREE.copy(), 3))}, "running"),
        ({"running": (THREE.copy(), THREE.copy()), "convention": "keras"}, "keras"),
        ({"running": (THREE.copy(), THREE.copy()), "momentum": None}, "momentum"),
    ],
    "batch_norm_backward": [
        *ANY_PASS,
        ({"dy": X[:2]}, "dy"),
        ({"dy": None}, "dy"),
        ({"inv_std": np.ones(2)}, "inv_std"),
        ({"mean": None}, "mean"),
        ({"activation": "relu"}, r"\by\b"),
        ({"activation": "relu", "y": X[:2]}, r"\by\b"),
    ],
    "update_running": [
        ({"convention": "keras"}, "keras.*pytorch"),
        ({"momentum": None}, "momentum"),
        ({"momentum": float("nan")}, "momentum"),
        ({"count": -1}, "count"),
        ({"count": np.array([4, 4])}, "count"),
        ({"var": np.ones(4)}, "one shape"),
        ({"running_mean": np.ones(3, np.int64)}, "running_mean"),
    ],
}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [pytest.param(name, *case, id=f"{name}-{'-'.join(case[0])}") for name in BAD for case in BAD[name]],
)
def test_bad_input_is_named(name, change, message):
    function = getattr(bnlab, name)
    function(**GOOD[name])  # a remembered good call must not let the bad one through
    with pytest.raises(bnlab.BnlabError, match=message):
        function(**GOOD[name] | change)


def test_a_refused_call_writes_nothing():
    out, running = X.copy(), (THREE.copy(), THREE.copy())
    with pytest.raises(bnlab.BnlabError):
        bnlab.batch_norm_train(X * 5, THREE, THREE[:2], out=out, running=running, poison=True)
    assert np.array_equal(out, X)
    assert np.array_equal(running, [THREE, THREE])


def test_odd_memory_is_read_rightly_or_refused():
    p = Problem.draw(SHAPE)
    unaligned = np.frombuffer(b"\0" + p.x.tobytes(), F32, offset=1).reshape(SHAPE)
    p.check_inference("cpu")
    for x in unaligned, p.x.astype(F32.newbyteorder()):
        try:
            y = bnlab.batch_norm(x, p.scale, p.bias, p.mean, p.var)
        except bnlab.BnlabError:
            continue
        p.assert_output(y.astype(F32), p.mean, p.var)


@pytest.mark.parametrize("change", [lambda t: t.to("meta"), lambda t: t.to_sparse()], ids=["meta", "sparse"])
def test_a_tensor_with_no_dense_memory_is_refused(change):
    torch = pytest.importorskip("torch", reason="these are PyTorch's tensors")
    x, three = torch.ones(SHAPE), torch.ones(3)
    bnlab.batch_norm(x, three, three, three, three)
    with pytest.raises(bnlab.BnlabError, match="dense tensor on the CPU or a CUDA device"):
        bnlab.batch_norm(change(x), three, three, three, three)
