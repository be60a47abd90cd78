"""Reading and writing ONNX files, and the side files that hold their weights."""

import math
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from bnlab.errors import InputError, ModelError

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


def read(path: Path) -> onnx.ModelProto:
    """Parse a file. One that isn't ONNX is refused before its bulk is read."""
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
            file.seek(0)
            return onnx.ModelProto.FromString(file.read())
    except (OSError, ValueError) as error:
        raise ModelError(f"Can't read '{path}': {error}. Check the path and its permissions.") from error
    except DecodeError as error:
        raise ModelError(
            f"'{path}' is corrupt, truncated or not ONNX. Export or download it again."
        ) from error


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


def byte_size(tensor: onnx.TensorProto) -> int:
    """The bytes that a numeric tensor's type and dimensions call for."""
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def read_side_files(tensors: Iterable[onnx.TensorProto], model_path: Path | None) -> None:
    """Bring external weights into their tensors. All are located before any is read."""
    places = [(tensor, *_locate(tensor, model_path)) for tensor in tensors]
    for tensor, path, offset in places:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(byte_size(tensor))
        except OSError as error:
            raise ModelError(f"Can't read the side file '{path}': {error}. Check its permissions.") from error
        tensor.ClearField("data_location")
        del tensor.external_data[:]


def side_file(tensor: onnx.TensorProto) -> str:
    """The name under which an external tensor gives its file."""
    return str({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


def _locate(tensor: onnx.TensorProto, model_path: Path | None) -> tuple[Path, int]:
    location = side_file(tensor)
    what = f"Tensor {tensor.name!r} is kept in the side file {location!r}"
    if model_path is None:
        raise ModelError(f"{what}, which a ModelProto can't locate. Pass the path of the model instead.")
    if not location or "\0" in location:
        raise ModelError(f"{what}, which is no file name. Export the model again.")
    folder = model_path.absolute().parent
    path = Path(os.path.realpath(folder / location))
    # Download caches link the model and its side file into one store, so the link's target counts too.
    if not any(path.is_relative_to(home) for home in (folder.resolve(), model_path.resolve().parent)):
        raise ModelError(
            f"{what}, which is outside the model's folder. bnlab reads side files only from there: "
            "save the model again with its weights beside it."
        )
    if not os.path.isfile(path):
        raise ModelError(f"{what}, which is missing. Copy it into '{folder}', beside the model.")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    size, has = byte_size(tensor), path.stat().st_size
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    except ValueError:
        offset = length = -1
    if offset < 0 or length != size:
        raise ModelError(
            f"{what}, with an offset or length that doesn't fit its {size:,} bytes. Export the model again."
        )
    if offset + size > has:
        raise ModelError(
            f"{what}, which is truncated: it has {has:,} bytes and needs {offset + size:,}. Copy it again."
        )
    return path, offset


def write(model: onnx.ModelProto, path: Path) -> None:
    """Write one file, whole or not at all."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        try:
            partial.write_bytes(model.SerializeToString())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Can't write '{path}': {error.strerror}. Choose a file in a writable folder with free space."
        ) from error
