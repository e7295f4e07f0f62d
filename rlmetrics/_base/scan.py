"""The fast path for the moments of a large array: each block is centred on the mean so far.

That saves the plain path's pass for a block's own mean and its copy without NaN. A block that lies
too far from that centre to keep its digits goes the plain way.
"""

import math

import numpy as np

from rlmetrics._base import summary
from rlmetrics._base.arrays import BLOCK, Array, as_floats
from rlmetrics._base.weights import present_blocks


def summarise(array: Array) -> summary.Summary:
    """Summarise all values of `array`, skipping NaN."""
    flat, total = array.reshape(-1), summary.EMPTY
    scratch = np.empty(min(len(flat), BLOCK))
    for start in range(0, len(flat), BLOCK):
        block, part = flat[start : start + BLOCK], None
        if total.size and block.dtype.kind == "f":
            part = _near(total.centre, as_floats(block), scratch[: len(block)])
        if part is None:
            (present,) = present_blocks(block)
            part = summary.of_values(present.values)
        total = summary.merge(total, part)
    return total


def _near(centre: float, block: Array, deviations: Array) -> summary.Summary | None:
    with np.errstate(all="ignore"):
        np.subtract(block, centre, out=deviations)
        (holes,) = np.isnan(block).nonzero()
        deviations[holes] = 0.0
        count = len(block) - len(holes)
        offset = float(np.add.reduce(deviations)) / max(count, 1)
        squares = float(np.add.reduce(np.square(deviations, out=deviations)))
    correction = count * offset * offset
    if not (count and 8 * correction <= squares < math.inf):
        return None
    low, high = float(np.fmin.reduce(block)), float(np.fmax.reduce(block))
    return summary.Summary(count, float(count), centre, offset, squares - correction, low, high)
