"""File operations that a crash or a full disk cannot leave half done."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlmetrics._base.checks import describe


def as_path(name: str, value: Any) -> Path:
    """Return an absolute path, so that a later change of directory does not move the file."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, got {describe(value)}.")
    return Path(value).expanduser().absolute()


def append(path: Path, data: bytes) -> None:
    """Hand all of `data` to the operating system, or leave the file as long as it was."""
    with open(path, "ab", buffering=0) as file:
        size, rest = os.fstat(file.fileno()).st_size, memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except BaseException:
            with contextlib.suppress(OSError):
                file.truncate(size)
            raise


def move_into_place(source: Path, target: Path) -> None:
    """Rename a finished file over `target`, such that a power cut leaves one or the other."""
    with open(source, "rb+") as file:
        os.fsync(file.fileno())
    os.replace(source, target)
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def rewrite(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace a file's contents at one stroke, keeping its permissions and any link to it."""
    path = path.resolve()
    temporary = path.with_name(f".{unlisted_name(path)}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.writelines(chunks)
        shutil.copymode(path, temporary)
        move_into_place(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def set_aside(path: Path, *, keep: Iterable[bytes], drop: bytes) -> None:
    """Cut a log down to `keep`, once `drop` is safe at the end of its `.dropped` file."""
    dropped = path.with_name(f"{unlisted_name(path)}.dropped")
    size = dropped.stat().st_size if dropped.exists() else 0
    append(dropped, drop)
    try:
        rewrite(path, keep)
    except OSError:
        os.truncate(dropped, size)  # The log still has those rows, and a retry moves them again.
        raise


def unlisted_name(path: Path) -> str:
    """TensorBoard reads every file that has "tfevents" in its name, so side files must not."""
    return path.name.replace("tfevents.", "")
