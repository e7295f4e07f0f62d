"""CRC-32C by numpy. TensorBoard's own takes a byte at a time, too slowly to check a whole log."""

import functools

import numpy as np

from rlmetrics._base.arrays import Array

_BLOCK = 1024
_POLYNOMIAL = 0x82F63B78

# Where the terms of each byte of a full block start in the table.
_TABLE_OFFSETS = 256 * np.arange(_BLOCK)[::-1]


def crc32c(data: bytes) -> int:
    """Return the checksum of `data`."""
    state = 0xFFFFFFFF
    for start in range(0, len(data), _BLOCK):
        state = _update(state, data[start : start + _BLOCK])
    return state ^ 0xFFFFFFFF


def _update(state: int, block: bytes) -> int:
    size = len(block)
    # The state goes into the first four bytes. What a shorter block cannot take is shifted on.
    start = (int.from_bytes(block[:4], "little") ^ state).to_bytes(4, "little")
    left_over = state >> (8 * size)
    codes = np.frombuffer(start[:size] + block[4:], np.uint8)
    terms = _table()[_TABLE_OFFSETS[-size:] + codes]
    return int(np.bitwise_xor.reduce(terms)) ^ left_over


@functools.cache
def _table() -> Array:
    """Return the term of byte `b` with `n` bytes after it, at index `256 * n + b`.

    A CRC is linear, so each byte adds a term that depends only on how many bytes follow it.
    """
    last_byte = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last_byte = (last_byte >> 1) ^ ((last_byte & 1) * np.uint32(_POLYNOMIAL))
    rows = [last_byte]
    for _ in range(_BLOCK - 1):
        rows.append(last_byte[rows[-1] & 255] ^ (rows[-1] >> 8))
    return np.concatenate(rows)
