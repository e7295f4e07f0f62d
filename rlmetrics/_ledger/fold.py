"""Turn the entries of a tape into partials, for all keys at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, floats_of
from rlmetrics._ledger.keys import Key, Known
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.tape import STRIDE, Part
from rlmetrics.reducers.base import merge_all


class Plan(NamedTuple):
    """The keys behind some codes. One block mostly has those of the last."""

    codes: bytes
    keys: dict[str, Key]
    mean_slots: list[str]
    mean_leaves: Array
    others: list[tuple[int, Key]]
    plain: bool  # Each code is of one float, for a mean of its own.


def _plan(codes: bytes, known: Known) -> Plan:
    leaves, sizes = np.frombuffer(codes, "<i4").reshape(-1, 2).T
    firsts = np.full(leaves.max(initial=0) + 1, len(leaves))
    firsts[leaves[::-1]] = np.arange(len(leaves))[
        ::-1
    ]  # The last assignment is the one that stays.
    order = leaves[np.sort(firsts[firsts < len(leaves)])].tolist()
    found = [(index, key) for index in order for key in known.by_index[index].keys.values()]
    means = {key.slot: index for index, key in found if key.is_mean}
    keys, others = {key.slot: key for _, key in found}, [x for x in found if not x[1].is_mean]
    plain = not others and len(means) == len(leaves) == len(order) and bool((sizes == 1).all())
    return Plan(codes, keys, [*means], np.array([*means.values()], np.intp), others, plain)


def fold(tape: Sequence[Any], known: Known, ledger: Ledger) -> Ledger:
    """The changes that the entries of `tape` make to `ledger`."""
    distinct, new = dict.fromkeys(tape[::STRIDE]), Ledger()
    codes = b"".join(distinct)
    if known.plan is None or known.plan.codes != codes:
        known.plan = _plan(codes, known)
    plan: Plan = known.plan
    if plan.plain and len(distinct) == 1 and (totals := _column_totals(tape)):
        new.keys, new.partials = plan.keys, dict(zip(plan.mean_slots, totals))
        return ledger.changes_for(new)
    block = _Block(tape)
    # Means take a few calls of numpy for all keys, and the others a few for each.
    new.keys, new.partials = plan.keys, dict(zip(plan.mean_slots, block.totals(plan.mean_leaves)))
    for index, parts in block.parts.items():
        new.count([(known.by_index[index].name, sum(nans for _, (_, nans) in parts))])
        for slot, key in known.by_index[index].keys.items():
            if key.is_mean:
                column = [new.partials[slot], *(given[slot] for _, (given, _) in parts)]
                new.partials[slot] = merge_all(key.reducer, column)
    for (index, key), places in zip(plan.others, block.places([i for i, _ in plan.others])):
        column = list(block.in_order(key, places, block.parts.get(index, ())))
        if column or key.slot not in ledger.partials:
            new.partials[key.slot] = merge_all(key.reducer, column or [key.reducer.empty()])
    if block.skipped is not None:
        counts = zip(*(each.tolist() for each in np.unique(block.skipped, return_counts=True)))
        new.count((known.by_index[index].name, count) for index, count in counts)
    return ledger.changes_for(new)


def _column_totals(tape: Sequence[Any]) -> Iterator[tuple[float, float]] | None:
    """The commonest block is a table of finite floats, a row for each call. This sums it."""
    weights, calls = tape[2::STRIDE], len(tape) // STRIDE
    table = np.frombuffer(b"".join(tape[1::STRIDE]), "<f8").reshape(calls, -1)
    if weights.count(None) == calls:  # Unlike a sum, `einsum` does not warn of an overflow.
        sums, weight = np.einsum("ij->j", table).tolist(), float(calls)
    elif None not in weights:
        sums, weight = np.einsum("ij,i->j", table, floats_of(weights)).tolist(), sum(weights)
    else:
        return None
    return zip(sums, itertools.repeat(weight)) if math.isfinite(sum(sums)) else None


class _Block:
    """The numbers of many calls, side by side."""

    def __init__(self, tape: Sequence[Any]) -> None:
        self.codes, weights, self._steps, parts = (tape[at::STRIDE] for at in (0, 2, 3, 4))
        codes = np.frombuffer(b"".join(self.codes), "<i4")
        self.leaves, self.sizes = codes[::2].astype(np.intp), codes[1::2]
        self.floats = self.numbers = np.frombuffer(b"".join(tape[1::STRIDE]), "<f8")
        self.weights: Array | None = None
        self.skipped: Array | None = None  # The leaf of each NaN.
        self.present: Array | None = None  # Unless all are.
        self.parts: dict[int, list[tuple[int, Part]]] = {}  # By leaf, each with its place.
        self._lengths: Array | None = None
        if np.count_nonzero(self.sizes <= 0):
            self.floats = np.where(self.sizes < 0, self.numbers.view("<i8"), self.numbers)
            self.present = self.sizes != 0
        if weights.count(None) < len(weights):
            given = np.array(weights, np.float64).repeat(self.lengths())  # None becomes NaN.
            self.weights = given / np.maximum(np.abs(self.sizes), 1)
            if None in weights:
                self.weights[given != given] = 1.0
            self._keep(self.weights > 0)
        missing = self.floats != self.floats
        if np.count_nonzero(missing):
            self.skipped = self.leaves[missing if self.present is None else missing & self.present]
            self._keep(~missing)
        if any(parts):
            for start, some in zip((self.lengths().cumsum() - self.lengths()).tolist(), parts):
                for at, part in (some or {}).items():
                    self.parts.setdefault(self.leaves.item(start + at), []).append(
                        (start + at, part)
                    )

    def _keep(self, mask: Array) -> None:
        if not mask.all():
            self.present = mask if self.present is None else self.present & mask

    def lengths(self) -> Array:
        if self._lengths is None:
            self._lengths = np.fromiter(map(len, self.codes), np.intp, len(self.codes)) // 8
        return self._lengths

    def totals(self, wanted: Array) -> Iterator[tuple[float, float]]:
        """`Mean.partial` for each of the `wanted` leaves."""
        if not len(wanted):
            return iter(())
        leaves, floats, weights = self.leaves, self.floats, self.weights
        if weights is not None:
            with np.errstate(all="ignore"):
                floats = floats * weights
        if self.present is not None:
            floats = np.where(self.present, floats, 0.0)
            weights = self.present if weights is None else weights
            weights = np.where(self.present, weights, 0.0)
        sums, counts = np.bincount(leaves, floats), np.bincount(leaves, weights)
        return zip(sums[wanted].tolist(), counts[wanted].astype(np.float64).tolist())

    def places(self, wanted: list[int]) -> list[Array]:
        """Where the values of each of the `wanted` leaves are, in order."""
        if not wanted:
            return []
        chosen = np.zeros(self.leaves.max() + 1, bool)
        chosen[wanted] = True
        mask = chosen[self.leaves]
        places = np.flatnonzero(mask if self.present is None else mask & self.present)
        # Up to 16 bits, numpy sorts in linear time.
        leaves = self.leaves[places].astype(np.min_scalar_type(len(chosen)))
        order = leaves.argsort(kind="stable")
        places, leaves = places[order], leaves[order]
        self.steps = np.array(self._steps, np.int64).repeat(self.lengths())
        starts, stops = leaves.searchsorted(wanted), leaves.searchsorted(wanted, "right")
        return [places[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]

    def in_order(self, key: Key, places: Array, parts: Sequence[tuple[int, Part]]) -> Iterator[Any]:
        """The partials among `parts`, with those of the numbers before and after each."""
        given = [(at, partials[key.slot]) for at, (partials, _) in parts if key.slot in partials]
        cuts = places.searchsorted([at for at, _ in given]).tolist() if given else []
        for count, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(places)])):
            if stop > start:
                run = places[start:stop]
                weights = None if self.weights is None else self.weights[run]
                yield key.reducer._partial_at(self._exact(key, run), weights, self.steps[run])
            yield from (partial for _, partial in given[count : count + 1])

    def _exact(self, key: Key, places: Array) -> Array:
        """The values at `places`, as integers if all of them are."""
        if self.floats is self.numbers:
            return self.floats[places]
        whole, integers = self.sizes[places] < 0, self.numbers.view("<i8")[places]
        if whole.all():
            return integers
        if key.traits.picks:
            return np.where(whole, integers.astype(object), self.floats[places].astype(object))
        return self.floats[places]
