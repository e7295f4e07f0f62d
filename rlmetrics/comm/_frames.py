"""Allgather objects of any size over a transport that only gathers bytes of equal length."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array

_HEADER = 8
# Large enough that a few hundred keys travel with their length, in one round.
_FIRST_FRAME = 1 << 13
# Bounds the device memory that a round takes, and keeps counts within 32 bits.
_LARGEST_FRAME = 1 << 26


def allgather_framed(gather: Callable[[Array], Array], obj: Any) -> list[Any]:
    """Gather `obj` through `gather`, which maps uint8 of shape (n,) to shape (ranks, n).

    Frame sizes are powers of two, because JAX compiles once for each shape. They follow from the
    first round alone, so ranks need no shared history to agree on them.
    """
    body = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    data = np.frombuffer(len(body).to_bytes(_HEADER, "little") + body, np.uint8)

    def send(start: int, size: int) -> Array:
        frame = np.zeros(size, np.uint8)
        piece = data[start : start + size]
        frame[: len(piece)] = piece
        return gather(frame)

    rounds = [send(0, _FIRST_FRAME)]
    ends = [_HEADER + int.from_bytes(row[:_HEADER].tobytes(), "little") for row in rounds[0]]
    sent = _FIRST_FRAME
    while (remaining := max(ends) - sent) > 0:
        size = min(max(1 << (remaining - 1).bit_length(), _FIRST_FRAME), _LARGEST_FRAME)
        rounds.append(send(sent, size))
        sent += size
    return [
        pickle.loads(np.concatenate([frames[rank] for frames in rounds])[_HEADER:end].data)
        for rank, end in enumerate(ends)
    ]
