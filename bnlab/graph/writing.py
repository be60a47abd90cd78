"""The one way in which bnlab writes a user's files. It needs no ONNX, which is slow to import."""

import os
import shutil
import stat
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from bnlab.errors import InputError


def write_files(files: Mapping[Path, bytes], *, make_folders: bool = False) -> None:
    """Write these files. None is replaced until all have been written in full, to temporary files.

    As with a plain write, a link leads to its target, a file that exists keeps its mode, its owner and
    its other names, and a read-only file is refused.
    """
    with ExitStack() as cleanup:
        try:
            moves = {}
            for path, data in files.items():
                if make_folders:
                    path.parent.mkdir(parents=True, exist_ok=True)
                target = Path(os.path.realpath(path))
                partial = target.parent / f".{uuid.uuid4().hex}.partial"
                old = _existing(path)
                partial.touch(0o600 if old else 0o666)  # private, until it has the old file's mode
                cleanup.callback(partial.unlink, missing_ok=True)
                partial.write_bytes(data)
                renames = old is None or _take_over(partial, target, old)
                moves[path] = (os.replace if renames else shutil.copyfile), partial, target
            for path in files:
                move, partial, target = moves[path]
                move(partial, target)
        except OSError as error:
            raise InputError(
                f"Can't write '{path}': {error.strerror}. "
                "Name a folder that you can write to, with free space."
            ) from error


def _existing(path: Path) -> os.stat_result | None:
    try:
        old = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(old.st_mode):
        raise InputError(f"Can't write '{path}': it is a folder or a device. Name a file.")
    if not os.access(path, os.W_OK):
        raise InputError(f"Can't write '{path}': it is read-only. Make it writable, or name another file.")
    return old


def _take_over(partial: Path, target: Path, old: os.stat_result) -> bool:
    """Give `partial` the owner, mode and access list of `target`. False if a rename would lose something."""
    with suppress(PermissionError):
        os.chown(partial, old.st_uid, old.st_gid)
        shutil.copystat(target, partial)
        os.utime(partial)
        return old.st_nlink == 1
    return False
