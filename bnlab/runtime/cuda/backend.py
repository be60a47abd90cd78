"""The cuda back end: compiled by NVRTC, launched through CuPy on the caller's current stream."""

import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, finalize

import numpy as np

from bnlab.codegen import render
from bnlab.codegen.program import Buffer, Program, Real, Target
from bnlab.errors import KernelError
from bnlab.optional import require
from bnlab.runtime.arrays.libraries import CuPy, Dims, Kind
from bnlab.runtime.cuda import cublas, devices, nvrtc
from bnlab.runtime.interface import Bound
from bnlab.runtime.launches import LaunchList, Resolved, by_alignment

_STATIC_SHARED, _MAX_DYNAMIC_SHARED = 1, 8  # CUfunction_attribute

_modules: WeakKeyDictionary[Program, dict[int, "Module"]] = WeakKeyDictionary()
_constants: WeakKeyDictionary[Buffer, dict[int, int]] = WeakKeyDictionary()
_retired: dict[int, list[Any]] = defaultdict(list)  # constants of deleted models, not yet freed


class Module:
    """CUDA text, loaded on one device."""

    def __init__(self, source: str, device: int) -> None:
        self._device = device
        self._functions: dict[str, Any] = {}
        cubin = nvrtc.compile_cubin(source, devices.architecture(device)).read_bytes()
        with devices.on(device):
            self._module = devices.cupy().cuda.Module()
            self._module.load(cubin)

    def function(self, name: str) -> Any:
        """The kernel, opted in to the device's maximum dynamic shared memory."""
        if name not in self._functions:
            driver, most = devices.cupy().cuda.driver, devices.facts(self._device)["shared_bytes"]
            with devices.on(self._device):
                function = self._module.get_function(name)
                static = driver.funcGetAttribute(_STATIC_SHARED, function.ptr)
                driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, most - static)
            self._functions[name] = function
        return self._functions[name]


_load = cache(Module)


class Cuda:
    name = "cuda"
    target: Target = "cuda"

    def workplace(self, kind: Kind) -> Kind:
        return CuPy(devices.current()) if kind.device is None else kind

    def facts(self, kind: Kind) -> dict[str, int]:
        assert kind.device is not None
        devices.architecture(kind.device)  # refuses a card that NVRTC can't serve
        return devices.facts(kind.device) | {"aligned": 1}

    def pointer(self, kind: Kind, order: Dims) -> Callable[[Any], Any]:
        return kind.address

    def bind(self, program: Program, symbols: Mapping[str, int], kind: Kind, strategy: str | None) -> Bound:
        def bind(aligned: int) -> Callable[..., None]:
            return _runner(LaunchList(program, {**symbols, "aligned": aligned}, strategy), kind)

        return Bound(program.decided(symbols, strategy), by_alignment(program, bind))


def backend() -> Cuda:
    devices.cupy()
    return Cuda()


def _constant(buffer: Buffer, device: int) -> int:
    """Constants stay out of CuPy's pool, which would reuse one while another stream still reads it.

    cudaFree synchronises the device, which graph capture forbids, so it is put off until the next upload.
    """
    copies = _constants.setdefault(buffer, {})
    if device not in copies:
        with devices.on(device), devices.cupy().cuda.using_allocator(None):
            _retired[device].clear()
            array = CuPy(device).from_numpy(np.ascontiguousarray(buffer.data, buffer.dtype))
        finalize(buffer, _retired[device].append, array)
        copies.setdefault(device, array.data.ptr)
    return copies[device]


def _runner(plan: LaunchList, kind: Kind) -> Callable[..., None]:
    """Kernel arguments are 8-byte slots of one buffer. A call rewrites the first slots, then launches."""
    cuda, program, device = devices.cupy().cuda, plan.program, kind.device
    assert device is not None
    modules = _modules.setdefault(program, {})
    if device not in modules:
        modules[device] = _load(render.source(program), device)
    module = modules[device]

    changing = [*program.inputs, *program.outputs, *program.reals, *plan.offsets]
    start = struct.Struct("".join("d" if isinstance(each, Real) else "q" for each in changing))
    slots = {each: i for i, each in enumerate(changing)}
    fixed = bytearray(start.size)

    def slot(value: Any) -> int:
        if isinstance(value, Buffer | Real) and value in slots:
            return slots[value]
        value = _constant(value, device) if isinstance(value, Buffer) else value
        fixed.extend(struct.pack("d" if isinstance(value, float) else "q", value))
        return len(fixed) // 8 - 1

    indices = [np.array([slot(a) for a in each.args], np.int64) for each in plan.launches]
    frame = np.frombuffer(fixed, np.int64)
    tables = [frame.ctypes.data + 8 * each for each in indices]
    actions: list[tuple[Callable[..., None], tuple[Any, ...], int]] = []
    for each, index, table in zip(plan.launches, indices, tables, strict=True):
        if each.name is None:
            actions.append((_product(each, device, frame, index), (), 0))
        else:
            geometry = (*each.grid, 1, 1)[:3] + (*each.block, 1, 1)[:3]
            head = module.function(each.name).ptr, *geometry, each.shared
            if each.overlaps and _can_overlap(device):
                actions.append((_overlapping(*head), (), table.ctypes.data))
            else:
                actions.append((cuda.driver.launchKernel, head, table.ctypes.data))

    new_scratch = kind.allocator((plan.scratch_bytes,), np.dtype(np.uint8), (0,)) if plan.offsets else None
    offsets, address, current_stream = tuple(plan.offsets.values()), kind.address, kind.stream()
    get_context, set_context = cuda.driver.ctxGetCurrent, cuda.driver.ctxSetCurrent
    context, lock = devices.context(device), threading.Lock()

    def run(*args: Any) -> None:
        if new_scratch:
            # The allocator is stream-ordered, so it is safe to release this on return.
            scratch = new_scratch()
            base = address(scratch)
            args += tuple([base + offset for offset in offsets])
        stream = current_stream()
        if (before := get_context()) != context:  # devices.on, written out for speed
            set_context(context)
        try:
            with lock:
                start.pack_into(fixed, 0, *args)
                for action, head, table in actions:
                    action(*head, stream, table, 0)
        finally:
            if before != context:
                set_context(before)

    run.needs = tables, module, program  # type: ignore[attr-defined]  # the launches point into these
    return run


@cache
def _can_overlap(device: int) -> bool:
    """From Hopper on, and from CUDA 12.3, where graphs can capture such a launch."""
    return devices.capability(device) >= 90 and devices.cupy().cuda.runtime.driverGetVersion() >= 12030


def _overlapping(function: int, *geometry: int) -> Callable[[int, int, int], None]:
    """A programmatic dependent launch, for which CuPy has no call."""
    driver = require("cuda.bindings.driver", "The cuda back end", "cuda-bindings")
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [attribute], 1
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = geometry[3:]
    handle, last_stream = driver.CUfunction(function), None

    def launch(stream: int, table: int, extra: int) -> None:
        nonlocal last_stream
        if stream != last_stream:
            config.hStream = last_stream = stream
        if status := driver.cuLaunchKernelEx(config, handle, table, extra)[0]:
            raise KernelError(f"CUDA refused a launch: {status.name}.")

    return launch


def _product(step: Resolved, device: int, frame: np.ndarray, index: np.ndarray) -> Callable[..., None]:
    out, sizes = step.args[2], step.args[3:]
    assert isinstance(out, Buffer)
    multiply: Any = cublas.product(device, out.dtype, *sizes)  # type: ignore[arg-type]
    return lambda stream, *_: multiply(*frame[index[:3]].tolist(), stream)
