"""The form in which calls wait to be folded into a ledger.

A tape is one list, with the six items of an `Entry` for each call. A number is 8 bytes, a float64
or an int64. Its code is 8 more: the index of its leaf, and the size of the array that it came in,
which is negative for an integer. A code of size 0 holds the place of a leaf that has no number
there, and `parts` has what such leaves gave instead.
"""

import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, WHOLE_TYPES

# A partial for some of a leaf's slots, and how many NaN it had.
Part = tuple[dict[str, Any], int]

# The codes, the numbers, the weight, the step, the parts by their places among the numbers, and
# the entry's load.
Entry = tuple[bytes, bytes, float | None, int, Any, int]
STRIDE = 6
PARTS, LOAD = 4, 5
CALL = 24  # The load of an entry, beside that of its numbers.

pack_code = struct.Struct("<ii").pack

_FORMATS = {kind: "q" if kind in WHOLE_TYPES else "d" for kind in NUMBER_TYPES}
_FORMATS[np.bool_] = "?7x"


def packer(types: Iterable[type]) -> Callable[..., bytes]:
    """Packs numbers of these types. It raises `struct.error` for an integer beyond int64."""
    return struct.Struct("<" + "".join(map(_FORMATS.__getitem__, types))).pack
