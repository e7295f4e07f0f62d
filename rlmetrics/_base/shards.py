"""Global arrays."""

import math
from typing import Any, TypeGuard

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, Array, Shape, as_array, join
from rlmetrics._base.frameworks import is_remote
from rlmetrics._base.regions import Pasted, Region, paste, shape_of, whole
from rlmetrics._base.shares import Ranks, Share, as_share, has_remote_array, locate
from rlmetrics._base.weights import Weight, Weights, check_weight, check_weight_shape

# What `locate_weight` gives. A weight with unread values is a `Share`, even if it is one array.
LocatedWeight = Weight | Share


def locate_weight(weight: Any) -> LocatedWeight:
    """Check as much of a weight as can be read without waiting."""
    if weight is None:
        return None
    if type(weight) in NUMBER_TYPES or not has_remote_array("weight", weight):
        return check_weight(weight)
    share = as_share(locate("weight", weight, None))
    for piece in share.pieces:
        if not is_remote(piece.array):
            check_weight(piece.array)
    return share


def is_per_element(weight: LocatedWeight) -> TypeGuard[Weights | Share]:
    """Whether it is an array of weights, and not one number."""
    return isinstance(weight, Weights | Share) and weight.shape != ()


def check_weight_fits(what: str, located: Any, weight: LocatedWeight) -> None:
    """Raise unless this rank has a weight for each of its values."""
    if not is_per_element(weight):
        return
    check_weight_shape(what, tuple(located.shape), weight.shape)
    if isinstance(weight, Share):
        regions = [_region_of_weight(weight, piece.region) for piece in as_share(located).pieces]
        if not all(map(weight.covers, regions)):
            raise ValueError(
                f"Another process holds the weights for this one's part of {what}. "
                "Shard weight as the values are sharded, or replicate it."
            )


def _region_of_weight(weight: Share, region: Region) -> Region:
    """The part of `weight` that broadcasts to `region` of the values."""
    return tuple((0, 1) if size == 1 else span for size, span in zip(weight.shape, region))


def assemble_weight(weight: LocatedWeight) -> LocatedWeight:
    """Check a weight whose pieces are on the host. It stays a share if this rank lacks some."""
    if not isinstance(weight, Share):
        return weight
    if weight.covers(whole(weight.shape)):
        return check_weight(paste(weight.pieces, whole(weight.shape)).values)
    for piece in weight.pieces:
        check_weight(piece.array)
    if not weight.shape:  # One number that only other processes hold, so nothing counts here.
        return 0.0
    return weight


def own_values(share: Share, weight: LocatedWeight) -> tuple[Array, Weight]:
    """The whole rows that this rank's pieces lie in, and a weight that is 0 outside the pieces."""
    values, is_own = _assemble(share)
    if not share.pieces:
        return values, None
    if isinstance(weight, Weights | Share):
        return values, check_weight(_weights_of_rows(share, weight) * is_own)
    if weight is None:
        return values, None if is_own.all() else check_weight(is_own)
    # One number is divided among the elements of the whole value, those of other ranks too.
    size = math.prod(share.shape)
    if not is_own.all():
        return values, check_weight(is_own * (weight / size))
    if values.size == size:
        return values, weight
    return values, weight * values.size / size


def _assemble(share: Share) -> Pasted:
    if not share.pieces:
        shape = (0, *share.shape[1:])
        return Pasted(np.empty(shape), np.empty(shape, bool))
    stretches = [paste(share.pieces, region) for region in share.row_regions()]
    if len(stretches) == 1:
        return stretches[0]
    values, is_filled = zip(*stretches)
    return Pasted(join(values), np.concatenate(is_filled))


def _weights_of_rows(share: Share, weight: Weights | Share) -> Array:
    weights = weight if isinstance(weight, Share) else as_share(weight.array)
    stretches = []
    for region in share.row_regions():
        pasted = paste(weights.pieces, _region_of_weight(weights, region))
        stretches.append(np.broadcast_to(pasted.values, shape_of(region)))
    return np.concatenate(stretches)


def _read(share: Share) -> Share:
    return share.map(lambda array: as_array("A shard", array))


def read_own_values(what: str, value: Any, weight: Any, comm: Ranks) -> tuple[Array, Weight]:
    """Check and read the values that this rank counts, with their weight. It waits for a device."""
    located_weight = locate_weight(weight)
    located = locate(what, value, comm)
    check_weight_fits(what, located, located_weight)
    if isinstance(located_weight, Share):
        located_weight = assemble_weight(_read(located_weight))
    if isinstance(located, Share) or isinstance(located_weight, Share):
        return own_values(_read(as_share(located)), located_weight)
    return as_array(what, located), located_weight


def own_part(what: str, value: Any, comm: Ranks, whole_axes: int = 0) -> Array:
    """`as_array`, but of a global array only what this rank counts, with the last axes whole."""
    if type(value) is np.ndarray:
        return as_array(what, value)
    located = locate(what, value, comm)
    if not isinstance(located, Share):
        return as_array(what, located)
    values, is_own = _assemble(_read(located))
    if values.shape == located.shape and is_own.all():
        return values
    batch_axes = max(len(located.shape) - whole_axes, 0)
    return _own_items(what, values, is_own, item_shape=located.shape[batch_axes:])


def _own_items(what: str, values: Array, is_own: Array, item_shape: Shape) -> Array:
    """One row for each item of which this rank has all. It may have no item in part."""
    item_size = math.prod(item_shape)
    if not values.size:
        return values.reshape(0, *item_shape)
    if values.size % item_size == 0:
        is_own = is_own.reshape(-1, item_size)
        is_whole = is_own.all(axis=1)
        if (is_whole == is_own.any(axis=1)).all():
            return values.reshape(-1, *item_shape)[is_whole]
    raise ValueError(
        f"{what} is sharded along its features, so no rank has whole observations. "
        "Shard it along the batch only."
    )
