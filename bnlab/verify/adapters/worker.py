"""The child process that calls a user's C function. It needs only the standard library, so it starts fast."""

import ctypes
import sys
from multiprocessing.connection import Connection


def serve(pipe: Connection, library: str, symbol: str) -> None:
    try:
        function = ctypes.CDLL(library)[symbol]
    except (OSError, AttributeError) as error:
        return pipe.send(str(error))
    pipe.send(None)
    while True:
        buffers, sizes, reals = pipe.recv()
        blocks, starts, pointers = [], [], []
        for data, margin, skew in (buffer or (b"", 0, 0) for buffer in buffers):
            blocks.append(ctypes.create_string_buffer(len(data) + 128))
            starts.append((ctypes.addressof(blocks[-1]) + 63) // 64 * 64 + skew)
            ctypes.memmove(starts[-1], data, len(data))
            pointers.append(ctypes.c_void_p(starts[-1] + margin if data else None))
        function(*pointers, *map(ctypes.c_int64, sizes), *map(ctypes.c_double, reals))
        pipe.send(
            [b and ctypes.string_at(start, len(b[0])) for start, b in zip(starts, buffers, strict=True)]
        )


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), *sys.argv[2:])
