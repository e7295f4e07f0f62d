"""The form in which calls wait to be folded into a ledger.

A tape is one list, with the six items of an `Entry` for each call. Each leaf of a call has 8 bytes
of numbers and a code of 8 more: the leaf's index, and whether the number is a float64, an int64 or
blank. A leaf whose number is blank has a part instead.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, WHOLE_TYPES, Array

# A flat copy of a small array; or a partial for some of a leaf's slots, and a count of NaN.
Part = Array | tuple[dict[str, Any], int]

# The codes, the numbers, the weight, the step, the parts by their places, and the load.
Entry = tuple[bytes, bytes, float | None, int, Any, int]
STRIDE = 6
CODES, NUMBERS, WEIGHT, STEP, PARTS, LOAD = range(STRIDE)

CALL = 24  # The load of an entry beside its numbers. A load is about a count of bytes.

FLOAT, BLANK, WHOLE = 1, 0, -1
pack_code = struct.Struct("<ii").pack

_FORMATS = {kind: "q" if kind in WHOLE_TYPES else "d" for kind in NUMBER_TYPES} | {np.bool_: "?7x"}


@functools.lru_cache(maxsize=256)
def packer(types: tuple[type, ...]) -> Callable[..., bytes]:
    """Packs numbers of these types. It raises `struct.error` for an integer beyond int64."""
    return struct.Struct("<" + "".join(map(_FORMATS.__getitem__, types))).pack
