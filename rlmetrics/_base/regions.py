"""Rectangular parts of an array, and how to put them together."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Region = tuple[tuple[int, int], ...]  # A start and a stop for each axis.


class Piece(NamedTuple):
    """The values in one region of a larger array."""

    region: Region
    array: Any


class Pasted(NamedTuple):
    values: npt.NDArray[Any]  # 0 where no piece had a value.
    is_filled: npt.NDArray[np.bool_]


def whole(shape: Sequence[int]) -> Region:
    """The region that is all of an array."""
    return tuple((0, size) for size in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in region)


def size_of(region: Region) -> int:
    return math.prod(shape_of(region))


def overlap(one: Region, other: Region) -> Region:
    """The region that both have, which may have the size 0."""
    spans = []
    for (start, stop), (other_start, other_stop) in zip(one, other):
        common_start = max(start, other_start)
        common_stop = min(stop, other_stop)
        spans.append((common_start, max(common_start, common_stop)))
    return tuple(spans)


def paste(pieces: Sequence[Piece], region: Region) -> Pasted:
    """Put together what pieces on the host have of `region`."""
    shape = shape_of(region)
    if len(pieces) == 1 and pieces[0].region == region:
        return Pasted(pieces[0].array.reshape(shape), np.broadcast_to(True, shape))
    dtypes = {piece.array.dtype for piece in pieces} or {float}
    pasted = Pasted(np.zeros(shape, np.result_type(*dtypes)), np.zeros(shape, bool))
    for piece in pieces:
        common = overlap(piece.region, region)
        if size_of(common):
            source = piece.array.reshape(shape_of(piece.region))
            pasted.values[_index(common, region)] = source[_index(common, piece.region)]
            pasted.is_filled[_index(common, region)] = True
    return pasted


def _index(part: Region, outer: Region) -> tuple[slice, ...]:
    """Where `part` is in an array that holds `outer`."""
    origins = [start for start, _ in outer]
    return tuple(slice(start - at, stop - at) for (start, stop), at in zip(part, origins))
