"""Every BN kernel compiles for a T4 and an H100, spills nothing, and moves 16 bytes at a time."""

import re
from dataclasses import replace

import pytest

from bnlab.codegen import render
from bnlab.dtypes import FLOAT32, FLOAT64, FLOATS
from bnlab.functional.programs import program
from bnlab.functional.validate import TENSORS
from bnlab.runtime.cuda import nvrtc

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

    local = re.findall(r"properties for (bn_\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill", log)
    assert {name for name, _, _ in local} == names
    assert [each for each in local if each[1:] != ("0", "0")] == []
