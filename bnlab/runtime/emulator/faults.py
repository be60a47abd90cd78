"""Formats a fault as a message: the kernel, block, thread, buffer, line and remedy."""

import ctypes
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bnlab.errors import KernelError
from bnlab.runtime.emulator.limits import MAX_SHARED, Dim3
from bnlab.runtime.emulator.listing import FILE, Listing, line_in

_NUMBERS = (
    "block thread line site access other_block other_thread other_line other_site other_access "
    "offset bytes extent item skew space count"
)
SIGNALS = (b"crash", b"stack", b"timeout")
BUFFER, SHARED, VARIABLE, LOCAL = range(4)  # emu::Space of native/races.cpp
_UNNAMED = "a static variable"
_VERBS = ("reads", "writes", "atomically updates", "atomically updates")
_SIMPLE = {
    "assert": "Assertion failed in {kernel}: {who} found `{text}` false.",
    "misuse": "Bad call in {kernel}: {who} {text}.",
    "trap": "Trap in {kernel}: {who} called __trap().",
    "crash": "Crash in {kernel}: {who} stopped with the signal '{text}'.",
    "division": "Crash in {kernel}: {who} divides an integer by zero. A GPU would go on with a wrong value.",
    "cast": (
        "Undefined conversion in {kernel}: {who} converts {text}, which can't hold it. A GPU clamps, but C++ "
        "leaves it undefined: clamp the value first, or call __float2int_rz or its kin."
    ),
    "shift": (
        "Undefined shift in {kernel}: {who} shifts a {fault.extent}-bit integer by {fault.offset}. "
        "Keep the distance from 0 to one less than the width, or shift a wider type."
    ),
    "wide shift": (
        "Undefined value in {kernel}: {who} shifts a {fault.extent}-bit integer by {fault.offset}. The "
        "emulator takes the distance modulo the width, where a GPU shifts every bit out."
    ),
    "return": "Missing return in {kernel}: {who} reaches the end of a function that must return a value.",
    "local atomic": (
        "Illegal atomic in {kernel}: {who} updates a local variable. Use shared or global memory."
    ),
    "scope": (
        "Dangling pointer in {kernel}: {who} uses the local variable {text} after its scope has ended. "
        "Declare it in an outer scope."
    ),
    "dead frame": (
        "Out-of-bounds access in {kernel}: {who} {verb} local memory that is not in use. Look for a pointer "
        "to a local of a function that has returned, or for an index far below zero."
    ),
    "stack": (
        "Crash in {kernel}: {who} overflowed its stack. Look for endless recursion or a huge local array."
    ),
    "timeout": (
        "Timeout in {kernel}: {who} was still running when the block's time ran out. "
        "Look for an endless loop, "
        "or a wait for a thread that has not run yet; if the block is just slow, pass a larger timeout."
    ),
    "mask": (
        "Bad warp mask in {kernel}: {who} calls a _sync function with mask {count:#010x}, "
        "which omits its lane."
    ),
    "width": "Bad shuffle in {kernel}: {who} passes width {count}. It must be a power of two, up to 32.",
    "launch bounds": (
        "Illegal launch of {kernel}: its __launch_bounds__ allow at most {count} threads in a block."
    ),
    "shared": (
        f"Illegal launch of {{kernel}}: it uses {{count}} bytes of shared memory, "
        f"and a block has {MAX_SHARED}."
    ),
    "host pointer": (
        "Host pointer in {kernel}: {who} {verb} the host's memory, which a GPU can't reach. Pass what "
        "cudaMalloc or cudaMallocManaged gave, also in a struct's members. Name a __device__ variable in the "
        "kernel itself."
    ),
    "freed": "Use after free in {kernel}: {who} {verb} memory that has been freed. Free it later.",
    "trace": (
        "{kernel} runs too long between barriers to be profiled: its trace passed {count} MB in {who}. "
        "Look for an endless loop, or give each block less work."
    ),
    "memory": "The emulator ran out of memory in {kernel}. Launch it on smaller arrays.",
    "absent lane": (
        "Undefined value in {kernel}: {who} shuffles from lane {count}, "
        "which is outside the mask or the block. "
        "The emulator gives NaN (or -1), where a GPU gives anything."
    ),
}


class Crash(KernelError):
    """A signal cut the kernel short, so this process's state is in doubt."""


class Fault(ctypes.Structure):
    """emu::Fault of native/scheduler.cpp."""

    _fields_ = (
        ("kind", ctypes.c_char * 32),
        ("text", ctypes.c_char * 224),
        *((name, ctypes.c_longlong) for name in _NUMBERS.split()),
    )


def lines_at(library: Path, sites: list[int], callers: bool = True) -> list[int]:
    """The user's line that each instruction came from, as a Listing numbers it; 0 if it is not known."""
    if not sites or not (tool := shutil.which("addr2line")):
        return [0] * len(sites)
    command = [tool, "--addresses", "--inlines", "-e", str(library), *map(hex, sites)]
    chains = re.split(r"(?m)^0x\w+$", subprocess.run(command, capture_output=True, text=True).stdout)[1:]
    if not callers:  # an instruction of an inlined header then has no line
        chains = [chain.strip().partition("\n")[0] for chain in chains]
    found = [re.search(rf"{re.escape(FILE)}:(\d+)", chain) for chain in chains]
    return [int(match[1]) if match else 0 for match in found] or [0] * len(sites)


@dataclass
class Story:
    fault: Fault
    kernel: str
    grid: Dim3
    block: Dim3
    listing: Listing
    cpp: str  # the text as it was compiled
    library: Path
    callers: Sequence[int] = ()  # sites, the innermost first, for a fault in a library's function

    def tell(self) -> str:
        fault = self.fault
        kind, self.text = fault.kind.decode(), fault.text.decode(errors="replace")
        self.where = self.listing.label(fault.line)
        self.who = self._thread(fault.block, fault.thread)
        line, other, *callers = lines_at(self.library, [fault.site, fault.other_site, *self.callers])
        line, other = line or fault.line or next(filter(None, callers), 0), other or fault.other_line
        if kind in _SIMPLE:
            words = {"kernel": self.kernel, "who": self.who, "text": self.text, "verb": _VERBS[fault.access]}
            message = _SIMPLE[kind].format(**words, count=fault.count, fault=fault)
            line, other = other or line, 0  # a signal's own instruction, or else the last access
        else:
            message = getattr(self, f"_{kind.replace(' ', '_')}")()
        return self.listing.quote(message, {line, other})

    def _thread(self, block: int, thread: int) -> str:
        return f"thread {_index(thread, self.block)} of block {_index(block, self.grid)}"

    def _element(self) -> str:
        if self.fault.space >= VARIABLE:  # the compiler tells its size, but not its type
            return f"byte {self.fault.offset} of {self.text}" if self.text != _UNNAMED else self.text
        first, width = self.fault.offset // self.fault.item, self.fault.bytes // self.fault.item
        return f"{self.text}[{first}:{first + width}]" if width > 1 else f"{self.text}[{first}]"

    def _bounds(self) -> str:
        fault = self.fault
        start = f"Out-of-bounds access in {self.kernel}: {self.who} {_VERBS[fault.access]}"
        if not fault.item and fault.space == LOCAL:
            return f"{start} local memory that is not its own. Share values through __shared__ memory."
        if not fault.item:
            where = "through a null pointer" if 0 <= fault.offset < 2**24 else "outside every buffer"
            return (
                f"{start} {where}, at address {fault.offset % 2**64:#x}. Check the pointer, "
                "and the index for overflow."
            )
        remedy = "Guard the index, or check the sizes that you pass."
        if fault.offset > fault.extent + 2**31:
            remedy = "An unsigned index, such as threadIdx.x - 1, has gone below zero."
        elif not fault.extent:
            remedy = "If it is `extern __shared__`, give its size in bytes: shared=, or third in <<<>>>."
        size = f"{fault.extent // fault.item} elements ({fault.extent} bytes)"
        if fault.space >= VARIABLE:
            size, remedy = f"{fault.extent} bytes", "Guard the index, or make the array larger."
        return f"{start} {self._element()}, but {self.text} has {size}. {remedy}"

    def _index(self) -> str:
        # The compiler gives the array's type and a column, somewhere in `name[i][j]`.
        text = line_in(self.cpp, self.fault.line)
        uses = list(re.finditer(r"(\w+)(?=((?:\s*\[(?:[^\[\]]|\[[^\[\]]*\])*\])+))", text))
        around = [use for use in uses if use.start() < self.fault.count <= use.end(2)] or uses
        name = around[-1][1] if around else "an array"
        return (
            f"Out-of-bounds access in {self.kernel}: {self.who} uses index {self.fault.offset} of {name}, "
            f"which is a {self.text}. Guard the index, or make the array larger."
        )

    def _alignment(self) -> str:
        fault = self.fault
        where = f"{self._element()} (byte {fault.offset})" if fault.space < VARIABLE else self._element()
        if not fault.item:
            where = "an address outside every buffer"
        elif fault.skew:
            where += f", in a view that itself starts {fault.skew} bytes off alignment,"
        return (
            f"Misaligned access in {self.kernel}: {self.who} uses {where} as a type that needs an address "
            f"divisible by {fault.count}. Use vectors only where the array's start and the offset are both "
            "aligned, and single elements elsewhere."
        )

    def _race(self) -> str:
        fault = self.fault
        atomics = (fault.access > 1) + (fault.other_access > 1)
        one_warp = (fault.block, fault.thread // 32) == (fault.other_block, fault.other_thread // 32)
        flag = "A flag needs a __threadfence() before it is set, and another after it is polled."
        if fault.count == 2 and one_warp:  # both are volatile
            remedy = (
                "`volatile` does not keep a warp in lockstep: since Volta its lanes are scheduled "
                "independently, so the warp-synchronous tail of older reductions is a fault. Use "
                f"__shfl_down_sync, or put a __syncwarp() between each read and write. {flag}"
            )
        elif fault.count:
            remedy = f"`volatile` alone orders nothing: use a barrier or an atomic. {flag}"
            if fault.other_block != fault.block:
                remedy += " Between blocks, __threadfence_block() will not do."
        elif fault.other_block != fault.block and atomics == 2:
            remedy = "An atomic that ends in _block is atomic only within its block."
        elif fault.other_block != fault.block and atomics:
            remedy = (
                "Blocks run in any order: set the value before the launch, and read it afterwards, or in "
                "the block that draws the last ticket after a __threadfence()."
            )
        elif atomics:
            remedy = "An atomic is safe only against other atomics: put a __syncthreads() between the two."
        elif fault.other_block != fault.block:
            remedy = "Blocks run in any order: give each its own element, use an atomic, or launch twice."
        elif fault.access and fault.other_access:
            remedy = (
                "Give each thread its own element, use an atomic, or put a __syncthreads() between the two."
            )
        else:
            remedy = (
                "A barrier is missing: put a __syncthreads() between the two (or use an atomic for a sum)."
            )
        return (
            f"Race in {self.kernel}: the result depends on thread order. "
            f"{self.who.capitalize()} {_VERBS[fault.access]} {self._element()}, which "
            f"{self._thread(fault.other_block, fault.other_thread)} {_VERBS[fault.other_access]}. {remedy}"
        )

    def _unwritten(self) -> str:
        return (
            f"Undefined value in {self.kernel}: {self.who} reads shared {self._element()}, "
            "which no thread has "
            "written. The emulator gives NaN (or -1), where a GPU gives anything."
        )

    _gap = _unwritten

    def _unset_memory(self) -> str:
        return (
            f"Uninitialised device memory in {self.kernel}: {self.who} {_VERBS[self.fault.access]} "
            f"{self._element()}, which nothing has written. cudaMalloc does not clear memory: copy to it, or "
            "call cudaMemset, for all of its size."
        )

    def _absent(self) -> str:
        fault = self.fault
        fate = (
            f"waits at another, on {self.listing.label(fault.other_line)}"
            if fault.other_line
            else "has returned"
        )
        return f"thread {_index(fault.other_thread, self.block)} {fate}"

    def _barrier(self) -> str:
        return (
            f"Divergent barrier in {self.kernel}: only some threads reach the __syncthreads() on "
            f"{self.where}. {self.who.capitalize()} waits there, but {self._absent()}. "
            "Every thread of a "
            "block must reach the same barrier: move it out of the branch, and don't return before it."
        )

    def _calls(self) -> str:
        return (
            f"Divergent barrier in {self.kernel}: {self.who} and thread "
            f"{_index(self.fault.other_thread, self.block)} reach the __syncthreads() on "
            f"{self.where} through different calls. Every thread of a block must make the same call: "
            "move it out of the branch."
        )

    def _iterations(self) -> str:
        return (
            f"Divergent barrier in {self.kernel}: {self.who} and thread "
            f"{_index(self.fault.other_thread, self.block)} reach the __syncthreads() on "
            f"{self.where} in different iterations of a loop. Every thread of a block must reach it in "
            "the same iteration: move it out of the branch, and don't `continue` past it."
        )

    def _warp(self) -> str:
        return (
            f"Divergent warp barrier in {self.kernel}: only some lanes of the mask reach the _sync call "
            "on "
            f"{self.where}. {self.who.capitalize()} waits there, but {self._absent()}. "
            "Move the call out of the branch, or narrow its mask."
        )


def unset_local(kernel: str, what: str, suspects: list[tuple[str, int]], listing: Listing) -> str:
    names = " or ".join(f"`{name}`" for name, _ in suspects)
    message = (
        f"Uninitialised variable in {kernel}: {what} depends on a local variable that is read before it is "
        f"set{f', perhaps {names}' if names else ''}. Give it a first value, as in `float sum = 0;`."
    )
    return listing.quote(message, (line for _, line in suspects))


def _index(flat: int, sizes: Dim3) -> str:
    x, y, z = sizes
    return str(flat) if y == z == 1 else f"({flat % x}, {flat // x % y}, {flat // (x * y)})"
