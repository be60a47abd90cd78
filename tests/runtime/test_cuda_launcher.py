"""The cuda back end's own Python, with the emulator standing where the driver would. No GPU is involved."""

import ctypes
import re
from types import SimpleNamespace

import numpy as np

from bnlab import reference
from bnlab.dtypes import FLOAT32
from bnlab.functional.programs import program
from bnlab.runtime import cuda, emulator
from bnlab.runtime.emulated import FACTS
from bnlab.runtime.kinds import NumPy


class OnDeviceOne(NumPy):
    def stream(self):
        return lambda: 77


class Driver:
    """Reads arguments as cuLaunchKernel does: through a table of pointers, by the kernel's types."""

    def __init__(self):
        self.device, self.seen = 0, []

    def load(self, source, device):
        return SimpleNamespace(function=lambda name: SimpleNamespace(ptr=(source, name)))

    def launch(self, function, gx, gy, gz, bx, by, bz, shared, stream, table, extra):
        source, name = function
        parameters = re.search(rf"{name}\((.*?)\)", source, re.S)[1].split(",")
        types = [ctypes.c_double if each.split()[0] == "double" else ctypes.c_longlong for each in parameters]
        slots = (ctypes.c_void_p * len(types)).from_address(table)
        args = [c_type.from_address(slot).value for c_type, slot in zip(types, slots, strict=True)]
        emulator.load(source).launch(name, (gx, gy, gz), (bx, by, bz), args, shared)
        self.seen.append((name, self.device, stream))


def test_arguments_stream_device_and_alignment(monkeypatch, rng):
    driver = Driver()
    runtime = SimpleNamespace(
        getDevice=lambda: driver.device, setDevice=lambda n: setattr(driver, "device", n)
    )
    fake = SimpleNamespace(runtime=runtime, driver=SimpleNamespace(launchKernel=driver.launch))
    monkeypatch.setattr(cuda, "_cupy", lambda: SimpleNamespace(cuda=fake))
    monkeypatch.setattr(cuda, "_load", driver.load)
    monkeypatch.setattr(cuda, "_modules", {})
    monkeypatch.setattr(cuda, "_can_overlap", lambda device: False)
    train = program("cuda", "train", (("x", FLOAT32), ("scale", FLOAT32)), False, False)
    sizes = {"outer": 3, "channels": 5, "inner": 8}
    run = cuda.Cuda().bind(train, sizes | FACTS, OnDeviceOne(1), "split").run

    memory, scale = rng.standard_normal(121, np.float32), rng.standard_normal(5, np.float32)
    for x, scalar in (memory[:-1], False), (memory[1:], True):
        results = [np.full(120, np.nan, np.float32), *np.full((3, 5), np.nan)]
        run(*(each.ctypes.data for each in (x, scale, *results)), 0.25)
        expected = reference.batch_norm_train(x.reshape(3, 5, 8), scale, None, eps=0.25)
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs.ravel(), atol=1e-6)
        assert ("scalar" in driver.seen[-1][0]) == scalar
    assert [each[1:] for each in driver.seen] == [(1, 77)] * 6
    assert driver.device == 0
