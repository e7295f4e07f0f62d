"""File operations that a crash or a full disk cannot leave half done."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from rlmetrics._base.checks import describe

# `Path` makes one slash of two. A single letter before the colon is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:[/\\]")
_CHUNK = 2**18


def as_path(name: str, value: object) -> Path:
    """Return an absolute path, so that a later change of directory does not move the file."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, got {describe(value)}.")
    if _URL.match(str(Path(value))) and not str(value).startswith("./"):
        raise ValueError(
            f"{name} must be a local path, got the URL {os.fspath(value)!r}. Write to a local "
            "folder and copy it there, or mount the storage."
        )
    return Path(value).expanduser().absolute()


def append(path: Path, data: bytes) -> None:
    """Hand all of `data` to the operating system, or leave the file as long as it was."""
    with open(path, "ab", buffering=0) as file:
        size_before = os.fstat(file.fileno()).st_size
        rest = memoryview(data)
        try:
            while rest:
                written = file.write(rest)
                rest = rest[written:]
        except BaseException:
            with contextlib.suppress(OSError):
                file.truncate(size_before)
            raise


def sync(path: Path) -> None:
    """Put a file, or a folder with all that is in it, on the disk."""
    if path.is_dir():
        for inner in path.iterdir():
            if not inner.is_symlink():
                sync(inner)
        _sync_names(path)
    elif path.is_file():
        # Windows syncs only a file that is open for writing.
        _fsync(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)


def _sync_names(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        _fsync(folder, os.O_RDONLY)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: Path, target: Path) -> None:
    """Rename `source` over `target`, such that a power cut leaves one or the other."""
    os.replace(source, target)
    _sync_names(target.parent)


def rewrite(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace a file's contents at one stroke, keeping its permissions and any link to it."""
    path = path.resolve()
    temporary = path.with_name(f".{_unlisted_name(path)}.tmp")
    try:
        temporary.unlink(missing_ok=True)
        with _open_like(path, temporary) as file:
            file.writelines(chunks)
        sync(temporary)
        move(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def set_aside(path: Path, spans: Sequence[range], end: bytes = b"") -> None:
    """Cut spans of bytes out of a log, once they and `end` are safe in its `.dropped` file."""
    dropped = dropped_path(path)
    log_size = path.stat().st_size
    dropped_size = dropped.stat().st_size if dropped.exists() else 0
    try:
        # The log may be read-only, but later rewinds must be able to append here.
        with _open_like(path, dropped, extra_mode=stat.S_IWUSR) as file:
            file.writelines(_read(path, spans))
            file.write(end)
        sync(dropped)
        rewrite(path, _read(path, _gaps(spans, log_size)))
    except BaseException:
        with contextlib.suppress(OSError):
            if path.stat().st_size == log_size:  # A retry will move those bytes again.
                os.truncate(dropped, dropped_size)
        raise


def dropped_path(path: Path) -> Path:
    """Return the file that takes what is cut out of the log at `path`."""
    return path.with_name(f"{_unlisted_name(path)}.dropped")


def _gaps(spans: Sequence[range], size: int) -> Iterator[range]:
    """Yield what lies before, between and after the spans, which are in order."""
    start = 0
    for span in spans:
        yield range(start, span.start)
        start = span.stop
    yield range(start, size)


def _read(path: Path, spans: Iterable[range]) -> Iterator[bytes]:
    with open(path, "rb") as file:
        for span in spans:
            file.seek(span.start)
            for start in span[::_CHUNK]:
                yield file.read(min(_CHUNK, span.stop - start))


def _open_like(model: Path, path: Path, extra_mode: int = 0) -> BinaryIO:
    """Open `path` to append, with the permissions of `model` from its first moment on."""
    mode = stat.S_IMODE(model.stat().st_mode) | extra_mode

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags, mode)
        with contextlib.suppress(OSError):  # Mounted object stores refuse it.
            os.chmod(name, mode)
        return descriptor

    return open(path, "ab", opener=opener)


def _unlisted_name(path: Path) -> str:
    """TensorBoard reads every file that has "tfevents" in its name, so side files must not."""
    return path.name.replace("tfevents.", "")
