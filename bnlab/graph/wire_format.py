"""Whether a file can be an ONNX model, from a few bytes of it. It needs no ONNX, which is slow to import."""

from pathlib import Path
from typing import BinaryIO

from bnlab.errors import ModelError

MAX_BYTES = 2**31 - 1  # protobuf's limit for one message; it holds for a model with its side files
_MAX_FIELDS = 100_000
_GRAPH_FIELD = 7
_VARINT, _SIZED = 0, 2
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Export the module with bnlab.export",
    b"\x80": "a Python pickle. Export the module with bnlab.export",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the model",
    b"\x93NUMPY": "a NumPy array. Pass the model's .onnx file",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"<!": "a web page. Download the raw file",
}


def check_file(path: Path) -> None:
    try:
        if not path.exists():
            raise ModelError(f"The model file '{path}' does not exist. Check the path.")
        if not path.is_file():
            raise ModelError(f"'{path}' is not a regular file. Pass the model's .onnx file.")
        size = path.stat().st_size
        if size == 0:
            raise ModelError(f"'{path}' is empty. Export or download the model again.")
        with path.open("rb") as file:
            _check_outline(file, size, path)
    except OSError as error:
        raise ModelError(f"Can't read '{path}': {error}. Check the path and its permissions.") from error


def _check_outline(file: BinaryIO, size: int, path: Path) -> None:
    """Hop over the top-level protobuf fields: they must include a graph, and end with the file."""
    head = file.read(32)
    for magic, what in _LOOKALIKES.items():
        if head.startswith(magic):
            raise ModelError(f"'{path}' is not an ONNX model: it looks like {what}.")
    file.seek(0)
    has_graph = False
    for _ in range(_MAX_FIELDS):
        field, kind = divmod(_varint(file), 8)
        if field == 0 or kind not in (_VARINT, _SIZED):
            break
        has_graph |= (field, kind) == (_GRAPH_FIELD, _SIZED)
        number = _varint(file)
        end = file.tell() + (number if kind == _SIZED else 0)
        if end > size and head.startswith(b"\x08"):  # ir_version opens every real file
            raise ModelError(
                f"'{path}' is truncated: it has {size:,} bytes but describes at least {end:,}. "
                "Export or download the model again."
            )
        if end == size and has_graph:
            if size > MAX_BYTES:
                raise ModelError(f"'{path}' has {size:,} bytes; the limit is 2 GiB. Split the model.")
            return
        if end >= size:
            break
        file.seek(end)
    raise ModelError(
        f"'{path}' is not an ONNX model, or is truncated. "
        "Pass a binary .onnx file, as bnlab.export and onnx.save write."
    )


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number
