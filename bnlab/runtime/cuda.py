"""The cuda back end: compiled by NVRTC, launched through CuPy on the caller's current stream."""

import os
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bnlab.codegen import render
from bnlab.codegen.program import Buffer, Program, Real, Target
from bnlab.errors import BackendError, KernelError
from bnlab.optional import require
from bnlab.runtime import nvrtc
from bnlab.runtime.interface import Bound
from bnlab.runtime.kinds import CuPy, Dims, Kind
from bnlab.runtime.launches import LaunchList, Resolved, by_alignment
from bnlab.runtime.products import multiply

_WITHOUT = "With no GPU, backend='emulator' runs the same CUDA text, and backend='cpu' is fast."
_STATIC_SHARED, _MAX_DYNAMIC_SHARED = 1, 8  # CUfunction_attribute

_modules: WeakKeyDictionary[Program, dict[int | None, "Module"]] = WeakKeyDictionary()
_constants: WeakKeyDictionary[Buffer, dict[int | None, Any]] = WeakKeyDictionary()
_thread = threading.local()


@cache
def _open() -> tuple[Any, int]:
    try:
        import cupy
    except ImportError:
        raise BackendError(
            "The cuda back end needs an NVIDIA GPU and CuPy, and CuPy is not installed. "
            f"Install cupy-cuda13x or cupy-cuda12x, to match the driver. {_WITHOUT}"
        ) from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise BackendError(f"No NVIDIA GPU can be used ({error}): check nvidia-smi. {_WITHOUT}") from None
    nvrtc.version()
    return cupy, os.getpid()


def _cupy() -> Any:
    cupy, process = _open()
    if process != os.getpid():
        raise BackendError("CUDA can't be used after a fork: start the process with the 'spawn' method.")
    return cupy


class Module:
    """CUDA text, loaded on one device."""

    def __init__(self, source: str, device: int | None = None) -> None:
        self._device = _cupy().cuda.Device(device)
        self._functions: dict[str, Any] = {}
        cubin = nvrtc.compile_cubin(source, f"sm_{self._device.compute_capability}").read_bytes()
        with self._device:
            self._module = _cupy().cuda.Module()
            self._module.load(cubin)

    def function(self, name: str) -> Any:
        """The kernel, allowed all the shared memory that the device has."""
        if name not in self._functions:
            driver = _cupy().cuda.driver
            with _cupy().cuda.Device(self._device.id):
                _cupy().cuda.runtime.setDevice(self._device.id)  # a new thread has no context until this
                function = self._module.get_function(name)
                most = self._device.attributes["MaxSharedMemoryPerBlockOptin"]
                static = driver.funcGetAttribute(_STATIC_SHARED, function.ptr)
                driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, most - static)
            self._functions[name] = function
        return self._functions[name]

    def launch(
        self, name: str, grid: Dims, block: Dims, args: Sequence[Any], shared: int = 0, stream: int = 0
    ) -> None:
        """`args` holds CuPy arrays and NumPy scalars; an int goes as long long, a float as double."""
        cuda = _cupy().cuda
        try:
            with cuda.Device(self._device.id):
                self.function(name)(tuple(grid), tuple(block), tuple(args), shared, _stream(stream))
        except cuda.driver.CUDADriverError as error:
            raise KernelError(f"CUDA refused to launch {name}: {error}") from None


def load(source: str) -> Module:
    """On the current device."""
    return _load(source, _cupy().cuda.runtime.getDevice())


_load = cache(Module)


def _stream(handle: int) -> Any:
    return _cupy().cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


class Cuda:
    name = "cuda"
    target: Target = "cuda"

    def workplace(self, kind: Kind) -> Kind:
        return CuPy(_cupy().cuda.runtime.getDevice()) if kind.device is None else kind

    def facts(self, kind: Kind) -> dict[str, int]:
        return _facts(kind.device)

    def pointer(self, kind: Kind, order: Dims) -> Callable[[Any], Any]:
        return kind.address

    def bind(self, program: Program, symbols: Mapping[str, int], kind: Kind, strategy: str | None) -> Bound:
        def bind(aligned: int) -> Callable[..., None]:
            return _runner(LaunchList(program, {**symbols, "aligned": aligned}, strategy), kind)

        return Bound(program.decided(symbols, strategy), by_alignment(program, bind))


def backend() -> Cuda:
    _cupy()
    return Cuda()


@cache
def _facts(device: int) -> dict[str, int]:
    attributes = _cupy().cuda.Device(device).attributes
    names = {
        "sms": "MultiProcessorCount",
        "shared_bytes": "MaxSharedMemoryPerBlockOptin",
        "cache_bytes": "L2CacheSize",
    }
    return {fact: attributes[name] for fact, name in names.items()} | {"aligned": 1}


def _constant(buffer: Buffer, device: int | None) -> int:
    copies = _constants.setdefault(buffer, {})
    if device not in copies:
        copies.setdefault(device, CuPy(device).from_numpy(np.ascontiguousarray(buffer.data, buffer.dtype)))
    return copies[device].data.ptr


def _runner(plan: LaunchList, kind: Kind) -> Callable[..., None]:
    """Every argument is 8 bytes in one frame. A call rewrites the frame's start, then launches."""
    cuda, program, device = _cupy().cuda, plan.program, kind.device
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
            actions.append((_product, (plan, each, frame, index), 0))
        else:
            geometry = (*each.grid, 1, 1)[:3] + (*each.block, 1, 1)[:3]
            head = module.function(each.name).ptr, *geometry, each.shared
            if each.overlaps and _can_overlap(device):
                actions.append((_overlapping(*head), (), table.ctypes.data))
            else:
                actions.append((cuda.driver.launchKernel, head, table.ctypes.data))

    new_scratch = kind.allocator((plan.scratch_bytes,), np.dtype(np.uint8), (0,)) if plan.offsets else None
    offsets, address, current_stream = tuple(plan.offsets.values()), kind.address, kind.stream()
    get_device, set_device, lock = cuda.runtime.getDevice, cuda.runtime.setDevice, threading.Lock()

    def run(*args: Any) -> None:
        if new_scratch:
            # Its library reuses it only after this stream's work, so it can go when we return.
            scratch = new_scratch()
            base = address(scratch)
            args += tuple([base + offset for offset in offsets])
        stream, before = current_stream(), get_device()
        if before != device or not hasattr(_thread, "has_context"):
            set_device(device)  # a new thread has no context until this
            _thread.has_context = True
        try:
            with lock:
                start.pack_into(fixed, 0, *args)
                for action, head, table in actions:
                    action(*head, stream, table, 0)
        finally:
            if before != device:
                set_device(before)

    run.needs = tables, module  # type: ignore[attr-defined]  # the launches point into these
    return run


@cache
def _can_overlap(device: int) -> bool:
    """From Hopper on, and from CUDA 12.3, where graphs can capture such a launch."""
    cuda = _cupy().cuda
    return int(cuda.Device(device).compute_capability) >= 90 and cuda.runtime.driverGetVersion() >= 12030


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


def _product(
    plan: LaunchList, step: Resolved, frame: np.ndarray, index: np.ndarray, stream: int, *_: int
) -> None:
    cupy, flat = _cupy(), []
    for buffer, address in zip(step.args[:3], frame[index[:3]].tolist(), strict=True):
        assert isinstance(buffer, Buffer)
        size = plan.value(buffer.size)
        memory = cupy.cuda.UnownedMemory(
            address, size * buffer.dtype.itemsize, None, cupy.cuda.runtime.getDevice()
        )
        flat.append(cupy.ndarray((size,), buffer.dtype, cupy.cuda.MemoryPointer(memory, 0)))
    with _stream(stream):
        multiply(cupy.matmul, *flat, *step.args[3:])
