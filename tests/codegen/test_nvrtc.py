"""The kernels of BN, convolution and pooling compile for a T4 and an H100, and spill nothing."""

import re
from dataclasses import replace
from functools import partial

import pytest

import bnlab
from bnlab.codegen import render
from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS
from bnlab.functional.programs import program
from bnlab.functional.validate import TENSORS
from bnlab.runtime.cuda import nvrtc
from tests.compile.windows import Net

SLOW = pytest.mark.slow

# Each pass, bare and with all that can be fused into it: task, arguments, ReLU.
VARIANTS = [
    ("inference", "x scale bias mean var", False),
    ("inference", "x scale bias mean var residual", True),
    ("train", "x scale bias", False),
    ("train", "x scale bias residual running_mean running_var", True),
    ("backward", "x dy scale mean inv_std", False),
    ("backward+residual", "x dy y scale mean inv_std", True),
    ("backward_eval", "x dy scale mean inv_std", False),
]


def every_kernel(dtype):
    programs = []
    for task, names, relu in VARIANTS:
        saved = ("mean", "inv_std") if task.startswith("backward") else ()
        types = [(n, dtype if n in TENSORS else FLOAT64 if n in saved else FLOAT32) for n in names.split()]
        programs.append(program("cuda", task, tuple(types), relu, False))
    return replace(programs[0], steps=tuple(step for each in programs for step in each.steps))


@pytest.mark.parametrize("arch", [75, pytest.param(90, marks=SLOW)])
@pytest.mark.parametrize("dtype", [pytest.param(d, marks=[SLOW] * (d != FLOAT32)) for d in FLOATS], ids=str)
def test_every_kernel_compiles_with_no_spill_and_wide_accesses(dtype, arch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    kernels = every_kernel(dtype)
    texts = {name: (function.body or function).text for function, name in kernels.functions.items()}
    names = set(texts)
    built = nvrtc.build(render.source(kernels), f"sm_{arch}", options=["--ptxas-options=-v"])
    ptx, log = built.ptx, built.log
    assert "warning" not in log

    bodies = dict(re.findall(r"\.entry (\w+)(.*?)\n}\n", ptx, re.S))
    assert set(bodies) == names
    wide = r"\.global\S*\.(v4\.[ubf]32|v2\.[ubf]64)"
    for name in names:
        if "scalar" not in name and "finish" not in name:
            in_flight = int(re.search(r"U = (\d+)", texts[name])[1])
            assert len(re.findall("ld" + wide, bodies[name])) >= in_flight, name
            assert "_sum_" in name or len(re.findall("st" + wide, bodies[name])) >= in_flight, name

    assert_in_registers(log, names)


def assert_in_registers(log, names):
    local = re.findall(r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill", log)
    local = [each for each in local if each[0] in names]
    assert len(local) == len(names)
    assert [each for each in local if each[1:] != ("0", "0")] == []


def window_kernels(dtype, sizes):
    """The widest tiles and the longest strips, with much before and after them."""
    g, rank = Net(dtype=dtype, opset=20), len(sizes)
    x = g.input(["batch", 64, *sizes])

    def around(layer):
        g.keep(g("Gelu", g("Add", g.bn(layer(g.silu(g.bn(x, 64))), 64), x)))

    def keeping_size(taps):
        return {"kernel_shape": [taps] * rank, "pads": [taps // 2] * 2 * rank}

    for op, taps, groups in ("Conv", 3, 1), ("ConvTranspose", 3, 1), ("Conv", 3, 64), ("Conv", 11, 64):
        around(
            partial(
                g.conv, inputs=64, outputs=64, kernel=[taps] * rank, op=op, group=groups, **keeping_size(taps)
            )
        )
    for op in "MaxPool", "AveragePool":
        around(partial(g, op, **keeping_size(3)))
    return bnlab.compile(g.proto).source("cuda")


@pytest.mark.parametrize(
    ("dtype", "sizes", "arch"),
    [
        pytest.param(
            dtype,
            sizes,
            arch,
            marks=[pytest.mark.slow] * (number > 0 or arch > 75),
            id=f"{dtype}-{len(sizes)}d-{arch}",
        )
        for number, (dtype, sizes) in enumerate(
            [
                (FLOAT32, (14, 14)),
                (FLOAT16, (14, 14)),
                (BFLOAT16, (200,)),
                (FLOAT32, (8, 8, 8)),
                (FLOAT64, ("d", "h", "w")),
            ]
        )
        for arch in (75, 90)
    ],
)
def test_convolution_and_pooling_spill_nothing(dtype, sizes, arch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    built = nvrtc.build(window_kernels(dtype, sizes), f"sm_{arch}", options=["--ptxas-options=-v"])
    assert "warning" not in built.log
    names = set(re.findall(r"\.entry (\w+)", built.ptx))
    assert {"conv_tiles", "conv_split", "conv_transpose_tiles", "depthwise", "max_pool"} <= {
        name.rpartition("_")[0] for name in names
    }
    assert_in_registers(built.log, names)
    assert not re.search(r"\b(atom|red)\.", built.ptx)
