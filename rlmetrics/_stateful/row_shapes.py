"""Refuse rows of the wrong shape when they are added, since a later fold could blame no call."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlmetrics._base.arrays import Shape, check_row_shapes
from rlmetrics._base.checks import in_context
from rlmetrics._base.shares import Share
from rlmetrics._base.weights import present_blocks
from rlmetrics._engine.rules import Key
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.ledger import Ledger, check_rows
from rlmetrics._reduction.remote import RemoteCall
from rlmetrics._reduction.rules import Rules
from rlmetrics.reducers.base import Form


def new_row_shapes(
    rules: Rules, call: Call | RemoteCall, known: Mapping[Key, Shape], ledgers: Sequence[Ledger]
) -> dict[Key, Shape]:
    """Check the rows of `call`, and return the shapes of those whose keys `known` lacks."""
    new = {}
    for key, shape in _row_shapes(call):
        if key in known:
            try:
                check_row_shapes(known[key], shape)
            except ValueError as error:
                raise in_context(repr(key.name), error) from None
        else:
            for ledger in ledgers:
                check_rows(rules, ledger, _example(rules, key, shape))
            new[key] = shape
    return new


def _example(rules: Rules, key: Key, shape: Shape) -> Ledger:
    """A ledger with rows of this shape, to try a merge with."""
    # Single numbers need one row, since an empty flat array would fit rows of any shape.
    rows = np.ones((0, *shape)) if shape else np.ones(1)
    return Ledger({key: rules.view(key).reducer.partial(rows, None)})


def _row_shapes(call: Call | RemoteCall) -> Iterator[tuple[Key, Shape]]:
    for at in call.special:
        leaf = call.leaves[at]
        if leaf.rule.is_simple:
            continue
        for key, view in leaf.keys.items():
            if view.traits.form is not Form.VALUES and _has_row_shape(call, at, view.traits.form):
                yield key, tuple(call.values[at].shape[1:])


def _has_row_shape(call: Call | RemoteCall, at: int, form: Form) -> bool:
    """An empty list fits any rows, and so do single numbers that are all NaN or masked."""
    value = call.values[at]
    if len(value.shape) > 1:
        return True
    if tuple(value.shape) == (0,) or (isinstance(value, Share) and not value.pieces):
        return False
    if form is Form.RAW or isinstance(call, RemoteCall):
        return True
    return any(len(block.values) for block in present_blocks(value, call.weight))
