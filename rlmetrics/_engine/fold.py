"""The fold: from the values that wait in a buffer to a partial for each of their keys."""

import dataclasses
import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import (
    BLOCK,
    WHOLE_TYPES,
    Array,
    Shape,
    as_floats,
    as_rows,
    floats_of,
    from_numbers,
    widen,
)
from rlmetrics._base.checks import in_context
from rlmetrics._base.weights import Block, Weight, present_blocks, spread
from rlmetrics._engine.ledger import Ledger, merge
from rlmetrics._engine.rules import Key, Leaf, Rules, View
from rlmetrics.reducers.base import NO_STEP, Form, merge_all


class Summarised(NamedTuple):
    """What some values of one leaf come to."""

    partials: dict[Key, Any]  # It lacks the keys that got nothing from them.
    nans: int = 0


@dataclasses.dataclass(slots=True)
class Entry:
    """One leaf's value in one call, unless that is a plain number under a simple rule."""

    leaf: Leaf
    # An array; `LocalShards` until it has been read; `Summarised`, if it was large; or the
    # `Ledger` of a `merge`. A string is an array of one object, and None an empty array.
    value: Any
    weight: Any = None  # A `Weight`, or `LocalShards` until it has been read.
    masks: Sequence[Any] = ()  # Those of vector infos, which pick its rows.
    is_unread: bool = False  # Whether any of the three has yet to come from a device.

    def __float__(self) -> float:
        """So that all values of a buffer convert in one go. The fold does not use this one."""
        return 0.0


PER_CALL = 5  # How many items a call has in `Buffer.calls`.
ENTRIES = 3  # Which of them has its entries.


@dataclasses.dataclass(slots=True)
class Buffer:
    """The calls that wait to be folded."""

    room: int  # How many items `codes` and `calls` may have together before a fold.
    codes: list[int] = dataclasses.field(default_factory=list)  # The leaf of each value.
    values: list[Any] = dataclasses.field(default_factory=list)  # Plain numbers and entries.
    end: int = 0  # Any values from here on are those of a call that has not been committed.
    # For each call: where its values end, the weight of its plain numbers, its step, its entries,
    # and its ledger if it is a `merge`. They lie end to end, so that slices give each column.
    calls: list[Any] = dataclasses.field(default_factory=list)
    row_shapes: dict[Key, Shape] = dataclasses.field(default_factory=dict)
    unread_calls: int = 0

    def trim(self, end: int) -> None:
        del self.values[end:]
        del self.codes[end:]


class _Column(NamedTuple):
    """The values of one leaf in order of arrival, each with the weight and step of its call."""

    values: list[Any]
    floats: Array
    weights: Array
    steps: Array


def fold(
    rules: Rules,
    before: Ledger,
    leaves: Sequence[Leaf],
    buffer: Buffer,
    calls: Sequence[Any],
    faults: Mapping[int, str],
) -> Ledger:
    """Fold `calls`, whose arrays are on the host, but for those whose indices `faults` has.

    It returns `before` with those calls in it, but with only the keys that they have. So the work
    grows with the calls alone. Nothing that is passed in changes.
    """
    ends, call_weights, call_steps, entries, merged = [
        calls[at::PER_CALL] for at in range(PER_CALL)
    ]
    after = merge(rules, [each.without_keys() for each in (before, *filter(None, merged))])
    bounds = np.array([0, *ends])
    call_of = np.arange(len(ends)).repeat(bounds[1:] - bounds[:-1])
    codes = np.frombuffer(struct.Struct(f"{ends[-1]}I").pack(*buffer.codes), np.uintc)
    # In the narrowest type, numpy sorts by radix.
    order = codes.astype(np.min_scalar_type(len(leaves))).argsort(kind="stable")
    for index, why in faults.items():
        after.faults[", ".join(repr(leaves[code].name) for code in codes[call_of == index])] = why
        order = order[call_of[order] != index]
    if not len(order):
        return after
    codes = codes.take(order)
    call_of = call_of.take(order)
    floats = floats_of(buffer.values).take(order)
    weights = floats_of(call_weights).take(call_of)
    starts = [0, *((codes[1:] != codes[:-1]).nonzero()[0] + 1).tolist()]
    totals = _totals(floats, weights, starts)
    with_entries = {entry.leaf.name for own in filter(None, entries) for entry in own}
    steps = None
    columns = zip(
        order[starts].tolist(), codes[starts].tolist(), starts, [*starts[1:], None], totals
    )
    for _, code, start, stop, (total, nans) in sorted(columns):  # In order of first appearance.
        leaf = leaves[code]
        try:
            if leaf.rule.is_mean and leaf.name not in with_entries:
                _enter_mean(leaf, total, nans, before, after)
                continue
            if steps is None:
                steps = np.array(call_steps)[call_of]
            own = slice(start, stop)
            values = list(map(buffer.values.__getitem__, order[own].tolist()))
            own_steps = _filled_in(steps[own], leaf, before, after)
            column = _Column(values, floats[own], weights[own], own_steps)
            _enter(leaf, list(_parts_of(leaf, column)), before, after)
        except Exception as error:
            raise in_context(repr(leaf.name), error) from error
    return after


def _enter_mean(leaf: Leaf, total: Any, nans: int, before: Ledger, after: Ledger) -> None:
    for key, view in leaf.views.items():
        earlier = before.partials.get(key)
        after.partials[key] = total if earlier is None else view.reducer.merge(earlier, total)
    if nans:
        after.nans[leaf.name] = before.nans.get(leaf.name, 0) + nans


def _totals(floats: Array, weights: Array, starts: list[int]) -> Iterator[tuple[Any, int]]:
    """For each stretch of plain numbers, the partial of its mean and its count of NaN."""
    has_weight = weights > 0
    is_nan = np.isnan(floats) & has_weight
    nans = np.diff(is_nan.nonzero()[0].searchsorted([*starts, len(floats)]))
    with np.errstate(all="ignore"):
        terms = floats * weights
        terms[is_nan | ~has_weight] = 0.0  # inf * 0 is NaN too.
        sums = np.add.reduceat(terms, starts)
        total_weights = np.add.reduceat(np.where(is_nan, 0.0, weights), starts)
    return zip(zip(sums.tolist(), total_weights.tolist()), nans.tolist())


def _filled_in(steps: Array, leaf: Leaf, before: Ledger, after: Ledger) -> Array:
    """Give each value that has no step the last one of its leaf, and note the new last one."""
    if not leaf.rule.is_labelled:
        return np.full(len(steps), NO_STEP)
    steps = np.append(before.steps.get(leaf.name, NO_STEP), steps)
    last_given = np.maximum.accumulate(np.where(steps == NO_STEP, 0, np.arange(len(steps))))
    steps = steps[last_given[1:]]
    if steps[-1] != NO_STEP:
        after.steps[leaf.name] = int(steps[-1])
    return steps


def _enter(leaf: Leaf, parts: Sequence[Summarised], before: Ledger, after: Ledger) -> None:
    """Merge a leaf's new parts with what it had before."""
    for key, view in leaf.views.items():
        partials = [part.partials[key] for part in parts if key in part.partials]
        if key in before.partials:
            partials.insert(0, before.partials[key])
        elif not (partials and leaf.rule.is_built_in):  # A user's first call tries its `merge` too.
            partials.insert(0, view.reducer.empty())
        after.partials[key] = partials[0] if len(partials) == 1 else _merged_in_turn(view, partials)
    if nans := sum([part.nans for part in parts]):
        after.nans[leaf.name] = before.nans.get(leaf.name, 0) + nans


def _merged_in_turn(view: View, partials: Iterable[Any]) -> Any:
    """What merging one partial at a time gives, so that no result depends on when folds came.

    A window that overflows forgets some of what orders a worker's later values. Until then, its
    partials can be merged in one batch.
    """
    batch: list[Any] = []
    kept = 0
    for partial in partials:
        if kept > view.traits.keeps:
            batch = [merge_all(view.reducer, batch)]
            kept = view.reducer._kept_count(batch[0])
        batch.append(partial)
        kept += view.reducer._kept_count(partial)
    return merge_all(view.reducer, batch)


def _parts_of(leaf: Leaf, column: _Column) -> Iterator[Summarised]:
    """One part for each `merge` in the column, and one for each stretch of values between them."""
    own: list[Summarised] = []
    for run in _runs_of(column):
        first = run.values[0]
        if type(first) is not Entry:
            own.append(_summarise_numbers(leaf, run))
        elif type(first.value) is not Ledger:
            own.append(_summarise_entries(run.values, int(run.steps[0])))
        else:
            yield _together(leaf, own)
            own = []
            yield Summarised(first.value.partials, first.value.nans.get(leaf.name, 0))
    yield _together(leaf, own)


def _runs_of(column: _Column) -> Iterator[_Column]:
    """Cut a column into runs of plain numbers, runs of arrays that can be joined, and the rest."""
    if Entry not in map(type, column.values):
        yield column
        return
    start = 0
    for _, run in itertools.groupby(map(_run_key, column.values, column.steps.tolist())):
        stop = start + len(list(run))
        yield _Column._make([field[start:stop] for field in column])
        start = stop


def _run_key(entry: Any, step: int) -> object:
    """Equal for neighbours that can be summarised together."""
    if type(entry) is not Entry:
        return None
    array = entry.value
    if not (type(array) is np.ndarray and entry.leaf.rule.is_simple):
        return id(entry)
    if entry.weight is None:
        return array.dtype, step
    if type(entry.weight) is float:
        return array.dtype, step, entry.weight, array.size
    return id(entry)


def _summarise_numbers(leaf: Leaf, run: _Column) -> Summarised:
    has_weight = run.weights > 0
    is_present = has_weight & ~np.isnan(run.floats)
    # Only now can the types be told, since a skipped NaN does not turn integers into floats.
    numbers = list(itertools.compress(run.values, is_present.tolist()))
    nans = int(np.count_nonzero(has_weight)) - len(numbers)
    if not numbers:
        return Summarised({}, nans)
    weights = run.weights[is_present]
    steps = run.steps[is_present]
    partials = {}
    for key, view in leaf.views.items():
        values = _exact(numbers, run.floats[is_present], view.traits.picks)
        partials[key] = view.reducer._partial_at_steps(values, weights, steps)
    return Summarised(partials, nans)


def _exact(numbers: Sequence[Any], floats: Array, picks: bool) -> Array:
    """The numbers as integers if all are, else as `floats`. With `picks`, each int stays one."""
    types = set(map(type, numbers))
    if types <= WHOLE_TYPES:
        return widen(from_numbers(numbers))
    if picks and not types.isdisjoint(WHOLE_TYPES):
        return np.array([int(n) if type(n) in WHOLE_TYPES else float(n) for n in numbers], object)
    return floats


def _summarise_entries(entries: Sequence[Entry], step: int) -> Summarised:
    first = entries[0]
    part = first.value
    if len(entries) > 1:
        joined = np.concatenate([entry.value for entry in entries], axis=None)
        weight = None if first.weight is None else first.weight * len(entries)
        part = summarise(first.leaf, joined, weight)
    elif not isinstance(part, Summarised):
        part = summarise(first.leaf, first.value, first.weight)
    partials = part.partials
    if step != NO_STEP:
        views = first.leaf.views
        partials = {key: views[key].reducer._at_step(each, step) for key, each in partials.items()}
    return Summarised(partials, part.nans)


def _together(leaf: Leaf, parts: Sequence[Summarised]) -> Summarised:
    partials = {}
    for key, view in leaf.views.items():
        if found := [part.partials[key] for part in parts if key in part.partials]:
            partials[key] = merge_all(view.reducer, found)
    return Summarised(partials, sum(part.nans for part in parts))


def summarise(leaf: Leaf, array: Array, weight: Weight) -> Summarised:
    """Summarise an array of any size, block by block. The result shares no memory with it."""
    partials = {}
    most_nans = 0  # A NaN counts once, however many views skip it.
    for key, view in leaf.views.items():
        found, nans = _partials_of(view, _blocks_for(view.traits.form, array, weight))
        most_nans = max(most_nans, nans)
        if found:
            partials[key] = merge_all(view.reducer, found)
    return Summarised(partials, most_nans)


def _partials_of(view: View, blocks: Iterable[Block]) -> tuple[list[Any], int]:
    """Partials that hold all of `blocks` between them, and the count of NaN."""
    partials = []
    nans = 0
    unmerged = 0
    for values, weights, block_nans in blocks:
        nans += block_nans
        if values.shape == (0,) and view.traits.form is not Form.RAW:
            continue
        if not view.reducer._is_built_in():  # It may keep or change what it gets.
            values = values.copy()
            weights = None if weights is None else weights.copy()
        partials.append(view.reducer.partial(values, weights))
        unmerged += len(values)
        # A merge copies all that a partial keeps, so wait for as many new values to stay linear.
        if unmerged > view.traits.keeps and len(partials) > 1:
            partials = [merge_all(view.reducer, partials)]
            unmerged = 0
    return partials, nans


def _blocks_for(form: Form, array: Array, weight: Weight) -> Iterable[Block]:
    """The values of `array` in the form that a reducer takes."""
    if form is Form.RAW:
        return [Block(as_rows(array), None)]
    if form is Form.ROWS and array.ndim > 1:
        return _blocks_of_rows(array, weight)
    return present_blocks(array, weight)


def _blocks_of_rows(array: Array, weight: Weight) -> Iterator[Block]:
    """Rows with NaN for elements of weight 0, and without the rows that have nothing else."""
    rows_per_block = max(BLOCK // max(math.prod(array.shape[1:]), 1), 1)
    all_weights = np.broadcast_to(1.0, array.shape) if weight is None else spread(weight, array)
    # An array with no rows gives one block too, since its reducer must learn their shape.
    for start in range(0, max(len(array), 1), rows_per_block):
        rows = as_floats(array[start : start + rows_per_block])
        weights = as_floats(all_weights[start : start + rows_per_block])
        nans = int(np.count_nonzero(np.isnan(rows) & (weights > 0)))
        rows = np.where(weights > 0, rows, np.nan)
        has_values = ~np.isnan(rows).all(axis=tuple(range(1, rows.ndim)))
        yield Block(rows[has_values], weights[has_values], nans)
