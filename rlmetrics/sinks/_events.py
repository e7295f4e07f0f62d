"""The framing of TensorBoard's event files: a length, the data, and a checksum after each."""

import functools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rlmetrics._base.arrays import Array

_HEAD, _TAIL = 12, 4
_BLOCK = 1024


def frame(data: bytes) -> bytes:
    return _head(len(data)) + data + _checksum(data)


def frames(path: Path) -> Iterator[tuple[int, bytes | None, str]]:
    """Each frame's size and data. A bad one has no data, but the damage, or "" if it is torn."""
    with open(path, "rb") as file:
        start, end = 0, os.fstat(file.fileno()).st_size
        while start < end:
            head, left = file.read(_HEAD), end - start
            length = int.from_bytes(head[:8], "little")
            size = _HEAD + length + _TAIL
            if head != _head(length):
                torn = left < _HEAD or _zeroed(file)
                damage = f"the length at byte {start} is damaged, so the rest cannot be read"
                yield left, None, "" if torn else damage
                return
            data = file.read(min(length, left))
            if size <= left and file.read(_TAIL) == _checksum(data):
                yield size, data, ""
            elif size > left or _zeroed(file):
                yield left, None, ""
                return
            else:
                yield size, None, f"the event at byte {start} is damaged"
            start = file.seek(start + size)


def _zeroed(file: BinaryIO) -> bool:
    """Tell whether the last byte read and all after it are zero, as a power cut leaves them."""
    file.seek(-1, os.SEEK_CUR)
    return not any(block.strip(b"\0") for block in iter(lambda: file.read(_BLOCK), b""))


@functools.lru_cache(maxsize=1024)
def _head(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    """Masked CRC-32C. TensorBoard's own takes a byte at a time, too slowly to check a whole log."""
    table, offsets = _table()
    state = 0xFFFFFFFF
    for start in range(0, len(data), _BLOCK):
        block = data[start : start + _BLOCK]
        size = len(block)
        first = (int.from_bytes(block[:4], "little") ^ state).to_bytes(4, "little")
        codes = np.frombuffer(first[:size] + block[4:], np.uint8)
        state = int(np.bitwise_xor.reduce(table[offsets[-size:] + codes])) ^ (state >> 8 * size)
    state ^= 0xFFFFFFFF
    return struct.pack("<I", (((state >> 15) | (state << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _table() -> tuple[Array, Array]:
    """A CRC is linear, so each byte adds a term that depends only on how many bytes follow it."""
    terms = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        terms = (terms >> 1) ^ (terms & 1) * np.uint32(0x82F63B78)
    rows = [terms]
    for _ in range(_BLOCK - 1):
        rows.append(terms[rows[-1] & 255] ^ (rows[-1] >> 8))
    return np.concatenate(rows), 256 * np.arange(_BLOCK)[::-1]
