"""Turn the entries of a tape into partials, for all keys at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, floats_of, widen
from rlmetrics._ledger.keys import Key, Known, Leaf
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.tape import BLANK, CODES, FLOAT, NUMBERS, PARTS, STEP, STRIDE, WEIGHT, WHOLE
from rlmetrics.reducers.base import merge_all

_GLANCE = 1024
_NOWHERE = np.empty(0, np.intp)


class Plan(NamedTuple):
    """The keys behind some codes. One block mostly has those of the last."""

    codes: bytes
    keys: dict[str, Key]
    mean_slots: list[str]  # Those of the leaves that are only means, and have numbers only.
    mean_leaves: Array
    others: list[Leaf]
    plain: bool  # Each code is of one float, for a mean of its own.


def _plan(codes: bytes, known: Known) -> Plan:
    indices, sorts = np.frombuffer(codes, "<i4").reshape(-1, 2).T
    # The first few calls mostly have every leaf, and so give the order of all.
    order = dict.fromkeys(indices[:_GLANCE].tolist())
    if len(indices) > _GLANCE and len(order) < np.count_nonzero(np.bincount(indices)):
        order = dict.fromkeys(indices.tolist())
    leaves = [known.by_index[index] for index in order]
    blank, keys, means, others = set(indices[sorts == BLANK].tolist()), {}, {}, []
    for leaf in leaves:
        keys.update(leaf.keys)
        if leaf.number not in blank and all(key.is_mean for key in leaf.keys.values()):
            means.update(dict.fromkeys(leaf.keys, leaf.number))
        else:
            others.append(leaf)
    plain = len(keys) == len(means) == len(leaves) == len(indices) and (sorts == FLOAT).all()
    return Plan(codes, keys, [*means], np.array([*means.values()], np.intp), others, plain)


def fold(tape: Sequence[Any], known: Known, ledger: Ledger) -> Ledger:
    """The changes that the entries of `tape` make to `ledger`."""
    distinct, new = dict.fromkeys(tape[CODES::STRIDE]), Ledger()
    codes = b"".join(distinct)
    if known.plan is None or known.plan.codes != codes:
        known.plan = _plan(codes, known)
    plan: Plan = known.plan
    new.keys = plan.keys
    if plan.plain and len(distinct) == 1 and (totals := _column_totals(tape)):
        new.partials = dict(zip(plan.mean_slots, totals))
        return ledger.changes_for(new)
    # Means take a few calls of numpy for all keys, and the others a few for each.
    block = _Block(tape)
    new.partials = dict(zip(plan.mean_slots, block.totals(plan.mean_leaves)))
    for leaf, places in zip(plan.others, block.places([leaf.number for leaf in plan.others])):
        parts = list(block.in_order(leaf, places))
        new.count((leaf.name, nans) for _, nans in parts)
        for slot, key in leaf.keys.items():
            column = [partials[slot] for partials, _ in parts if slot in partials]
            if column or slot not in ledger.partials:
                new.partials[slot] = merge_all(key.reducer, column or [key.reducer.empty()])
    new.count((known.by_index[index].name, count) for index, count in block.nans)
    return ledger.changes_for(new)


def _column_totals(tape: Sequence[Any]) -> Iterator[tuple[float, float]] | None:
    """The commonest block is a table of finite floats, a row for each call. This sums it."""
    weights, calls = tape[WEIGHT::STRIDE], len(tape) // STRIDE
    table = np.frombuffer(b"".join(tape[NUMBERS::STRIDE]), "<f8").reshape(calls, -1)
    if weights.count(None) == calls:  # Unlike a sum, `einsum` does not warn of an overflow.
        sums, weight = np.einsum("ij->j", table).tolist(), float(calls)
    elif None not in weights:
        sums, weight = np.einsum("ij,i->j", table, floats_of(weights)).tolist(), sum(weights)
    else:
        return None
    return zip(sums, itertools.repeat(weight)) if math.isfinite(sum(sums)) else None


class _Block:
    """The numbers of many calls side by side, each at its place."""

    def __init__(self, tape: Sequence[Any]) -> None:
        self._tape, weights = tape, tape[WEIGHT::STRIDE]
        codes = np.frombuffer(b"".join(tape[CODES::STRIDE]), "<i4")
        self.leaves, self.sorts = codes[::2].astype(np.intp), codes[1::2].copy()
        self.floats = self.numbers = np.frombuffer(b"".join(tape[NUMBERS::STRIDE]), "<f8")
        self.present = self.sorts != BLANK
        if np.count_nonzero(whole := self.sorts == WHOLE):
            self.floats = np.where(whole, self.numbers.view("<i8"), self.numbers)
        self.weights: Array | None = None
        if weights.count(None) < len(weights):
            self.weights = self._for_each([1.0 if each is None else each for each in weights])
            self.present &= self.weights > 0
        self.nans: Any = ()
        if np.count_nonzero(missing := self.floats != self.floats):
            leaves, counts = np.unique(self.leaves[missing & self.present], return_counts=True)
            self.nans = zip(leaves.tolist(), counts.tolist())
            self.present &= ~missing
        # For each leaf, the place, the part, the weight and the step of each call that has one.
        self.parts: dict[int, list[tuple[Any, ...]]] = {}
        if any(tape[PARTS::STRIDE]):
            start, leaf_at = 0, self.leaves.item
            for own, _, weight, step, parts, _ in zip(*[iter(tape)] * STRIDE):
                for at, part in (parts or {}).items():
                    found = start + at, part, weight, step
                    self.parts.setdefault(leaf_at(start + at), []).append(found)
                start += len(own) // 8

    def _for_each(self, of_calls: Sequence[Any]) -> Array:
        sizes = np.fromiter(map(len, self._tape[CODES::STRIDE]), np.intp, len(of_calls))
        return np.array(of_calls).repeat(sizes // 8)

    def totals(self, wanted: Array) -> Iterator[tuple[float, float]]:
        """`Mean.partial` for each of the `wanted` leaves."""
        if not len(wanted):
            return iter(())
        floats, weights = self.floats, self.weights
        if weights is not None:
            with np.errstate(all="ignore"):
                floats = floats * weights
        if not self.present.all():
            floats = np.where(self.present, floats, 0.0)
            weights = np.where(self.present, 1.0 if weights is None else weights, 0.0)
        sums, counts = np.bincount(self.leaves, floats), np.bincount(self.leaves, weights)
        return zip(sums[wanted].tolist(), counts[wanted].astype(np.float64).tolist())

    def places(self, wanted: list[int]) -> list[Array]:
        """Where the numbers of each of the `wanted` leaves are, in order."""
        if not (wanted and self.present.any()):
            return [_NOWHERE] * len(wanted)
        chosen = np.zeros(self.leaves.max() + 1, bool)
        chosen[wanted] = True
        places = np.flatnonzero(chosen[self.leaves] & self.present)
        # Up to 16 bits, numpy sorts in linear time.
        leaves = self.leaves[places].astype(np.min_scalar_type(len(chosen)))
        order = leaves.argsort(kind="stable")
        places, leaves, self.steps = (
            places[order],
            leaves[order],
            self._for_each(self._tape[STEP::STRIDE]),
        )
        starts, stops = leaves.searchsorted(wanted), leaves.searchsorted(wanted, "right")
        return [places[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]

    def in_order(self, leaf: Leaf, places: Array) -> Iterator[tuple[dict[str, Any], int]]:
        """Partials and counts of NaN, for each run of a leaf's numbers or of its parts."""
        parts, done = self.parts.get(leaf.number, []), 0
        cuts = places.searchsorted([part[0] for part in parts]).tolist() if parts else []
        sorts = zip(cuts, [getattr(part[1], "dtype", "") for part in parts], parts)
        for (cut, _), run in itertools.groupby(sorts, lambda sort: (sort[0], id(sort[1]))):
            yield from self._of_numbers(leaf, places[done:cut])
            done, (_, given, weights, steps) = cut, zip(*[part for _, _, part in run])
            yield from (
                given if type(given[0]) is tuple else [_of_arrays(leaf, given, weights, steps)]
            )
        yield from self._of_numbers(leaf, places[done:])

    def _of_numbers(self, leaf: Leaf, places: Array) -> Iterator[tuple[dict[str, Any], int]]:
        if len(places):
            weights = None if self.weights is None else self.weights[places]
            yield (
                {
                    slot: key.reducer._partial_at(
                        self._exact(key, places), weights, self.steps[places]
                    )
                    for slot, key in leaf.keys.items()
                },
                0,
            )

    def _exact(self, key: Key, places: Array) -> Array:
        """The values at `places`, as integers if all of them are."""
        if self.floats is not self.numbers:
            whole, integers = self.sorts[places] == WHOLE, self.numbers.view("<i8")[places]
            if whole.all():
                return integers
            if key.traits.picks:
                return np.where(whole, integers.astype(object), self.floats[places].astype(object))
        return self.floats[places]


def _of_arrays(leaf: Leaf, arrays: Any, weights: Any, steps: Any) -> tuple[dict[str, Any], int]:
    """The partials and the count of NaN of flat arrays of one dtype, each from its own call."""
    values, sizes = widen(np.concatenate(arrays)), [*map(len, arrays)]
    steps, present, shares = np.repeat(steps, sizes), values == values, None
    nans = len(values) - np.count_nonzero(present)
    if weights.count(None) < len(weights):
        each = [1.0 if w is None else w / max(size, 1) for w, size in zip(weights, sizes)]
        shares = np.repeat(each, sizes)
        nans, present = np.count_nonzero(~present & (shares > 0)), present & (shares > 0)
    if not present.all():
        values, steps, shares = (
            values[present],
            steps[present],
            None if shares is None else shares[present],
        )
    keys = leaf.keys.items() if len(values) else ()
    return {slot: key.reducer._partial_at(values, shares, steps) for slot, key in keys}, int(nans)
