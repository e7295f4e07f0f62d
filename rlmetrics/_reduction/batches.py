"""The plain path of a fold: from a batch, which is one leaf's value in one call, to partials."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import BLOCK, Array, as_floats, as_rows
from rlmetrics._base.weights import Block, Weight, Weights, present_blocks, spread
from rlmetrics._engine.rules import NONE, STRING, Key
from rlmetrics._reduction.rules import Leaf, View
from rlmetrics.reducers._ages import Newest
from rlmetrics.reducers.base import NO_STEP, Form, merge_all


class Folded(NamedTuple):
    """What some values of one leaf come to."""

    partials: dict[Key, Any]  # It lacks the keys that got nothing from them.
    nans: int = 0


def fold_value(leaf: Leaf, value: Any, weight: Weight, step: int) -> Folded:
    if leaf.kind == NONE:
        return Folded({})
    if leaf.kind == STRING:
        return Folded(dict.fromkeys(leaf.keys, Newest.of(value, step)))
    array = np.asarray(value)
    partials = {}
    most_nans = 0  # A NaN counts once, however many views skip it.
    for key, view in leaf.keys.items():
        found, nans = _partials_of(view, blocks_for(view.traits.form, array, weight), weight)
        most_nans = max(most_nans, nans)
        if found:
            partial = merge_all(view.reducer, found)
            if step != NO_STEP:
                partial = view.reducer._at_step(partial, step)
            partials[key] = partial
    return Folded(partials, most_nans)


def _partials_of(view: View, blocks: Iterable[Block], weight: Weight) -> tuple[list[Any], int]:
    """Partials that hold all of `blocks` between them, and the count of NaN."""
    reducer = view.reducer
    partials = []
    nans = 0
    unmerged = 0
    for block in blocks:
        nans += block.nans
        if block.values.shape == (0,) and view.traits.form is not Form.RAW:
            continue
        if not reducer._is_built_in():
            block = _for_users_reducer(view, block, weight)
        partials.append(reducer.partial(block.values, block.weights))
        unmerged += len(block.values)
        # A merge copies all that a partial keeps, so wait for as many new values to stay linear.
        if unmerged > view.traits.keeps and len(partials) > 1:
            partials = [merge_all(reducer, partials)]
            unmerged = 0
    return partials, nans


def _for_users_reducer(view: View, block: Block, weight: Weight) -> Block:
    """Copies, which it may keep or change. Under a mask, it gets weights of 1."""
    values = block.values.copy()
    if block.weights is not None:
        return Block(values, block.weights.copy())
    if isinstance(weight, Weights) and view.traits.form is not Form.RAW:
        return Block(values, np.ones(len(values)))
    return Block(values, None)


def blocks_for(form: Form, array: Array, weight: Weight) -> Iterable[Block]:
    """The values of `array` in the form that a reducer takes."""
    if form is Form.RAW:
        return [Block(as_rows(array), None)]
    if form is Form.ROWS and array.ndim > 1:
        return _blocks_of_rows(array, weight)
    return present_blocks(array, weight)


def _blocks_of_rows(array: Array, weight: Weight) -> Iterator[Block]:
    row_size = max(math.prod(array.shape[1:]), 1)
    rows_per_block = max(BLOCK // row_size, 1)
    weights = None if weight is None else spread(weight, array)
    # An array with no rows gives one block too, since its reducer must learn their shape.
    for start in range(0, max(len(array), 1), rows_per_block):
        rows = slice(start, start + rows_per_block)
        yield _present_rows(array[rows], None if weights is None else as_floats(weights[rows]))


def _present_rows(array: Array, weights: Array | None) -> Block:
    """Mark elements of weight 0 as NaN, and leave out the rows that have nothing else."""
    rows = as_floats(array)
    is_nan = np.isnan(rows)
    if weights is not None:
        is_nan &= weights > 0
        rows = np.where(weights > 0, rows, np.nan)
    has_values = ~np.isnan(rows).all(axis=tuple(range(1, rows.ndim)))
    kept_weights = None if weights is None else weights[has_values]
    return Block(rows[has_values], kept_weights, int(np.count_nonzero(is_nan)))
