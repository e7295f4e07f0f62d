"""The framing of TensorBoard's event files: a length, the data, and a checksum after each."""

import functools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rlmetrics.sinks._crc32c import crc32c

_LENGTH_SIZE = 8
_CHECKSUM_SIZE = 4
_HEAD_SIZE = _LENGTH_SIZE + _CHECKSUM_SIZE


class Frame(NamedTuple):
    """One event in a file, or a stretch that should have been one."""

    size: int
    data: bytes | None = None  # None if it is damaged.
    warning: str = ""  # An end that a kill or a power cut tore gets none.


def frame(data: bytes) -> bytes:
    """Return an event's data as it is written to a file."""
    return _head(len(data)) + data + _checksum(data)


def read_frames(path: Path) -> Iterator[Frame]:
    """Yield frames that cover the whole file."""
    with open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size
        start = 0
        while start < end:
            found = _read_frame(file, start, end - start)
            yield found
            start = file.seek(start + found.size)


def _read_frame(file: BinaryIO, start: int, bytes_left: int) -> Frame:
    head = file.read(_HEAD_SIZE)
    length = int.from_bytes(head[:_LENGTH_SIZE], "little")
    if head != _head(length):
        if bytes_left < _HEAD_SIZE or _rest_is_zero(file):
            return Frame(bytes_left)
        warning = f"the length at byte {start} is damaged, so the rest cannot be read"
        return Frame(bytes_left, warning=warning)
    size = _HEAD_SIZE + length + _CHECKSUM_SIZE
    if size > bytes_left:
        return Frame(bytes_left)
    data = file.read(length)
    if file.read(_CHECKSUM_SIZE) == _checksum(data):
        return Frame(size, data)
    if _rest_is_zero(file):
        return Frame(bytes_left)
    return Frame(size, warning=f"the event at byte {start} is damaged")


def _rest_is_zero(file: BinaryIO) -> bool:
    """Tell whether the last byte read and all after it are zero, as a power cut leaves them."""
    file.seek(-1, os.SEEK_CUR)
    while block := file.read(1024):
        if block.strip(b"\0"):
            return False
    return True


@functools.lru_cache(maxsize=1024)
def _head(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    """Return the CRC-32C, masked as the format asks."""
    crc = crc32c(data)
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)
