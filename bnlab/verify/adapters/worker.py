"""The child process that calls a user's C function. It doesn't import NumPy, so it starts fast."""

import ctypes
import sys

from bnlab.runtime.process import connect_to_parent


def serve(library: str, symbol: str) -> None:
    requests, send = connect_to_parent()
    try:
        function = ctypes.CDLL(library)[symbol]
    except (OSError, AttributeError) as error:
        return send(str(error))
    send(None)
    for buffers, sizes, reals in requests:
        blocks, starts, pointers = [], [], []
        for data, margin, skew in (buffer or (b"", 0, 0) for buffer in buffers):
            blocks.append(ctypes.create_string_buffer(len(data) + 128))
            starts.append((ctypes.addressof(blocks[-1]) + 63) // 64 * 64 + skew)
            ctypes.memmove(starts[-1], data, len(data))
            pointers.append(ctypes.c_void_p(starts[-1] + margin if data else None))
        function(*pointers, *map(ctypes.c_int64, sizes), *map(ctypes.c_double, reals))
        send([b and ctypes.string_at(start, len(b[0])) for start, b in zip(starts, buffers, strict=True)])


if __name__ == "__main__":
    serve(*sys.argv[1:])
