"""Collect one interval's values: check each call, and let its values wait until a fold.

For each leaf of a call, a code and a value are appended to two flat lists. One append to a third
list then commits the call, so whatever stops it before that leaves no trace.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import (
    BLOCK,
    NUMBER_READERS,
    NUMBER_TYPES,
    Shape,
    as_array,
    check_row_shapes,
)
from rlmetrics._base.shards import (
    LocalShards,
    Ranks,
    Shard,
    as_shards,
    check_weight_fits,
    fetch,
    hold,
    locate,
    locate_weight,
    own_values,
    paste,
)
from rlmetrics._base.weights import Weights, present_blocks, spread
from rlmetrics._engine.fold import ENTRIES, PER_CALL, Buffer, Entry, fold, summarise
from rlmetrics._engine.ledger import Ledger, Mark, merge
from rlmetrics._engine.rules import NONE, NUMBER, STRING, ClashError, Key, Leaf, Names, Rules
from rlmetrics.reducers.base import NO_STEP, Form
from rlmetrics.trees import Path, as_branch, check_depth, children, is_mask, plain_key

# A buffer's room is counted in slots of about 40 bytes, which is what a plain number takes.
_BYTES_PER_SLOT = 40
_SLOTS_PER_ENTRY = 8
_SLOTS_PER_KEY = 50  # It stands for the time that a fold spends on each key.
_LEAST_ROOM = (1 << 20) // _BYTES_PER_SLOT
# While a call waits for a device, a fold would make the host wait too, so it comes much later.
_ROOM_WHILE_UNREAD = (64 << 20) // _BYTES_PER_SLOT
_MOST_UNREAD_CALLS = 1024

# Keys that have gone stay known, until there are more than these allow.
_KNOWN_PER_KEY = 4
_SPARE_KEYS = 4096

# Beyond this, a copy of a copy joins its oldest ledgers, which their origins may then refuse.
_MOST_INHERITED = 8

_ARRAY_WEIGHTS = Weights, LocalShards


class _Branch:
    """What has been seen in the dict at one path.

    Only str keys are here, since a lookup would take the keys 1.0 and True for 1.
    """

    def __init__(self, path: Path) -> None:
        check_depth(path)
        self.path = path
        self.mask_key = f"_{path[-1]}" if path else None  # Where its parent may have its mask.
        self.codes: dict[str, int] = {}  # Those of numbers under a simple rule.
        self.branches: dict[str, _Branch] = {}


class _Found(NamedTuple):
    """A leaf that the walk leaves for later."""

    at: int  # Its place in the buffer.
    branch: _Branch
    key: str | int
    masks: Sequence[Any]


class KnownKeys:
    """The leaves whose names are claimed. It only grows, so a collector replaces it at times."""

    def __init__(self, rules: Rules, keys: Iterable[Key]) -> None:
        self._rules = rules
        self._names = Names()
        self.leaves: list[Leaf] = []  # A leaf's index here is its code.
        self.codes: dict[tuple[Path, str], int] = {}  # By path and kind.
        self.root = _Branch(())
        self.spare = _SPARE_KEYS  # How many more leaves and branches may become known.
        for key in keys:
            # A key that came during a reduce may clash with one that the reduce carried over.
            # That is not raised here, but by the next reduce, on all ranks.
            with contextlib.suppress(ClashError):
                self.code_of(key.path, key.kind, "in earlier values")
        self.spare += _KNOWN_PER_KEY * len(self.leaves)

    def code_of(self, path: Path, kind: str, where: str) -> int:
        """The code of a leaf. For a new one, it raises `ClashError` unless the name is free."""
        if (path, kind) not in self.codes:
            leaf = self._rules.leaf(path, kind)
            self._names.claim(leaf.views, where)
            self.leaves.append(leaf)
            self.codes[path, kind] = len(self.leaves) - 1
            self.spare -= 1
        return self.codes[path, kind]


class Collector:
    """The values that one worker has taken in during one interval. It has no lock of its own."""

    outlives_calls = True  # So that any thread or stream may have made the copies that it holds.

    def __init__(self, rules: Rules, comm: Ranks, known: KnownKeys | None = None) -> None:
        self.rules = rules
        self.comm = comm  # It decides which shards of a global array count here.
        self.known = known or KnownKeys(rules, ())
        self.buffer = Buffer(_LEAST_ROOM)
        self.ledger = Ledger()  # What has been folded. Each fold adds to it in place.
        self.inherited: list[Ledger] = []  # In a copy, the values that came with it.
        self.reserved: Sequence[Ledger] = ()  # Values elsewhere, whose names and shapes still hold.
        self._calls_before = 0

    def successor(self, ledgers: Sequence[Ledger], reserved: Sequence[Ledger]) -> "Collector":
        """A collector that starts with `ledgers`, as `fold` gives them, and knows these keys."""
        new = Collector(self.rules, self.comm, self.known)
        *new.inherited, new.ledger = ledgers
        new.reserved = reserved
        new._calls_before = self.version() + 1
        if len(new.inherited) > _MOST_INHERITED:  # It is a copy of a copy, many times over.
            both = merge(self.rules, new.inherited[:2])
            both.origin = new.inherited[1].origin
            new.inherited[:2] = [both]
        return new

    def version(self) -> int:
        """A count that grows whenever the values change, here or in a successor."""
        return self._calls_before + len(self.buffer.calls)

    def become_copy(self, origin: Mark) -> None:
        """Have the next call fold the values so far, and keep them apart as inherited."""
        self.ledger.origin = self.ledger.origin or origin
        self.buffer.room = 0

    def folded_keys(self) -> Iterator[Key]:
        for ledger in (*self.inherited, self.ledger, *self.reserved):
            yield from ledger.partials

    def claim_names_anew(self) -> None:
        """Fold, and then hold just the names that have values, here or in what is reserved."""
        self.fold()
        self.known = KnownKeys(self.rules, self.folded_keys())

    def add(self, tree: Any, weight: Any, step: int, where: str = "in this call") -> None:
        """Take in one call, or raise and change nothing. It waits for no device."""
        buffer = self.buffer
        if len(buffer.codes) != buffer.end or buffer.end + len(buffer.calls) >= buffer.room:
            buffer = self.make_room()
        root = self.known.root
        number_weight = 1.0  # That of each plain number.
        if weight is not None:
            weight = locate_weight(weight)
            if type(weight) is float:
                number_weight = weight
            else:  # Then even a known number needs an entry, for its own weight.
                root = _Branch(())
        found: list[_Found] = []
        self._walk(tree if type(tree) is dict else as_branch(tree), root, (), found)
        entries = self._entries(found, weight, where) if found else ()
        end = len(buffer.codes)
        call = end, number_weight, step, entries, None
        if entries:
            if not _can_wait(entries):
                _read(entries, are_held=False)
                self.fold(call)
                return
            self._keep(entries)
        # No function is called between these lines, so no signal comes, and they are one step.
        buffer.end = end
        buffer.calls += call

    def make_room(self) -> Buffer:
        """Return a buffer that is not full, and has nothing left from a failed call."""
        self.buffer.trim(self.buffer.end)
        if self.buffer.end + len(self.buffer.calls) >= self.buffer.room:
            self.fold()
        return self.buffer

    def _walk(
        self, node: dict[Any, Any], branch: _Branch, masks: Sequence[Any], found: list[_Found]
    ) -> None:
        """Append each leaf's value. A known number gets its code here, and the rest are `found`."""
        codes = self.buffer.codes
        values = self.buffer.values
        known = branch.codes
        for key, value in node.items():
            if type(value) in NUMBER_TYPES and key in known:
                codes.append(known[key])
                values.append(value)
            elif (
                type(value) in NUMBER_READERS
                and key in known
                and type(number := NUMBER_READERS[type(value)](value)) in NUMBER_TYPES
            ):
                codes.append(known[key])
                values.append(number)
            elif type(value) is dict or children(value) is not None:
                below = branch.branches.get(key) or self._new_branch(branch, key)
                own_masks = _masks_of(key, node, masks) if below.mask_key in node else masks
                self._walk(
                    value if type(value) is dict else as_branch(value), below, own_masks, found
                )
            elif not _is_vector_mask(key, node):
                own_masks = _masks_of(key, node, masks)
                found.append(_Found(len(codes), branch, plain_key(branch.path, key), own_masks))
                codes.append(0)
                values.append(value)

    def _new_branch(self, parent: _Branch, key: object) -> _Branch:
        branch = _Branch((*parent.path, plain_key(parent.path, key)))
        self.buffer.room -= _SLOTS_PER_ENTRY  # So that a fold comes even if every call is refused.
        if isinstance(key, str):
            parent.branches[key] = branch
            self.known.spare -= 1
        return branch

    def _entries(self, found: Sequence[_Found], weight: Any, where: str) -> list[Entry]:
        """Give the leaves that the walk left their codes, and then check their values."""
        codes = self.buffer.codes
        values = self.buffer.values
        self.buffer.room -= _SLOTS_PER_ENTRY * len(found)
        for at, branch, key, _ in found:
            codes[at] = self.known.code_of((*branch.path, key), _kind_of(values[at], weight), where)
        entries = []
        for at, branch, key, masks in found:
            leaf = self.known.leaves[codes[at]]
            if leaf.kind == NUMBER and leaf.rule.is_simple:
                if isinstance(key, str):
                    branch.codes[key] = codes[at]
                if type(values[at]) in NUMBER_TYPES and type(weight) not in _ARRAY_WEIGHTS:
                    continue
            values[at] = _entry(leaf, values[at], weight, masks, self.comm)
            entries.append(values[at])
        for entry in entries:
            if not entry.leaf.rule.is_simple:
                self._claim_rows(_row_shapes(entry))
        return entries

    def _claim_rows(self, shapes: Iterable[tuple[Key, Shape]]) -> None:
        """Refuse rows of another shape now, since a later fold could blame no call."""
        for key, shape in shapes:
            ledgers = (*self.inherited, self.ledger, *self.reserved)
            earlier = [self._row_shape(key, ledger) for ledger in ledgers]
            try:
                for each in (*earlier, self.buffer.row_shapes.setdefault(key, shape)):
                    check_row_shapes(shape if each is None else each, shape)
            except ValueError as error:
                raise ClashError(f"{key.name!r}: {error}") from None

    def _row_shape(self, key: Key, ledger: Ledger) -> Shape | None:
        reducer = self.rules.view(key).reducer
        if key in ledger.partials and reducer._is_built_in():
            return reducer._row_shape(ledger.partials[key])
        return None

    def _keep(self, entries: Sequence[Entry]) -> None:
        """Make entries independent of the caller's arrays, and count the room that they take."""
        buffer = self.buffer
        unread = [entry for entry in entries if entry.is_unread]
        size = sum([_keep_on_host(entry) for entry in entries if not entry.is_unread])
        if unread:
            size += _keep_unread(unread)
            if not buffer.unread_calls:
                buffer.room += _ROOM_WHILE_UNREAD - _LEAST_ROOM
            buffer.unread_calls += 1
        buffer.room -= size // _BYTES_PER_SLOT
        if buffer.unread_calls >= _MOST_UNREAD_CALLS:
            buffer.room = 0

    def claim(self, ledger: Ledger, where: str) -> list[int]:
        """Claim the names and the shapes of rows in a ledger, and return its leaves' codes."""
        codes = [self.known.code_of(key.path, key.kind, where) for key in ledger.partials]
        shapes = {key: self._row_shape(key, ledger) for key in ledger.partials}
        self._claim_rows((key, shape) for key, shape in shapes.items() if shape is not None)
        return list(dict.fromkeys(codes))  # A leaf's views have one code.

    def merge(self, ledger: Ledger) -> None:
        """Take in another worker's values, or raise and change nothing."""
        buffer = self.make_room()
        codes = self.claim(ledger, "in a partial")
        entries = [Entry(self.known.leaves[code], ledger) for code in codes]
        buffer.codes += codes
        buffer.values += entries
        buffer.room -= _slots_for(self.rules, ledger)
        end = len(buffer.codes)
        call = end, 1.0, NO_STEP, entries, ledger
        if _can_wait(entries):
            buffer.end = end
            buffer.calls += call
        else:
            self.fold(call)

    def fold(self, last_call: Sequence[Any] = ()) -> list[Ledger]:
        """Fold what waits, and return the ledgers: any inherited ones, and then its own.

        A `last_call` is committed by this fold, and so only if that succeeds.
        """
        if self.buffer.calls or last_call:
            self._fold([*self.buffer.calls, *last_call])
        else:
            self.buffer = Buffer(_LEAST_ROOM)  # Without what a failed call may have left.
        if self.ledger.origin is not None:
            self._set_inherited_apart(self.ledger.origin)
        if self.known.spare < 0:  # Too many keys have come and gone.
            self.known = KnownKeys(self.rules, self.folded_keys())
        return [*self.inherited, self.ledger]

    def _set_inherited_apart(self, origin: Mark) -> None:
        """Finish what `become_copy` began."""
        ledger = self.ledger
        own = Ledger(seconds=ledger.seconds, steps=dict(ledger.steps))
        marks = dict.fromkeys([*ledger.marks, origin], True)
        inherited = dataclasses.replace(ledger, seconds={}, marks=marks)
        if ledger.partials:  # With the next line, this is one step.
            self.inherited += [inherited]
        self.ledger = own

    def _fold(self, calls: Sequence[Any]) -> None:
        ledger = self.ledger
        self.buffer.trim(calls[-PER_CALL])
        faults = {}
        if self.buffer.unread_calls:
            faults = _read_or_drop(calls[ENTRIES::PER_CALL], are_held=self.outlives_calls)
        changes = fold(self.rules, ledger, self.known.leaves, self.buffer, calls, faults)
        # A fold visits each of its keys and copies their windows, so it must take in as much.
        buffer = Buffer(max(_LEAST_ROOM, _slots_for(self.rules, changes)))
        calls_before = self._calls_before + len(calls)
        # These lines are one step, as in `add`.
        ledger.partials |= changes.partials
        ledger.nans |= changes.nans
        ledger.steps |= changes.steps
        ledger.seconds = changes.seconds
        ledger.faults = changes.faults
        ledger.marks = changes.marks
        self._calls_before = calls_before
        self.buffer = buffer


def _can_wait(entries: Iterable[Entry]) -> bool:
    """A user's reducer may fail, and must do so in the call that is to blame."""
    return all(entry.leaf.rule.is_built_in for entry in entries)


def _slots_for(rules: Rules, ledger: Ledger) -> int:
    """What merging with it costs. A window's value is copied in a quarter of a number's time."""
    views = zip(map(rules.view, ledger.partials), ledger.partials.values())
    kept = [view.reducer._kept_count(partial) for view, partial in views if view.traits.labelled]
    return _SLOTS_PER_KEY * len(ledger.partials) + sum(kept) // 4


def _kind_of(value: Any, weight: Any) -> str:
    """In a call of weight 0 a string is skipped, as None is."""
    if isinstance(value, str):
        return NONE if weight == 0 else STRING
    return NONE if value is None else NUMBER


def _is_vector_mask(key: object, node: Mapping[Any, Any]) -> bool:
    """Whether `node[key]` says which envs gave another entry, as in Gymnasium's infos."""
    return is_mask(key, node) and np.ndim(node[key]) == 1


def _masks_of(key: object, node: Mapping[Any, Any], masks: Sequence[Any]) -> Sequence[Any]:
    """The `masks` from above, and the key's own if it has one."""
    own = f"_{key}"
    return [*masks, node[own]] if own in node and _is_vector_mask(own, node) else masks


def _entry(leaf: Leaf, value: Any, weight: Any, masks: Sequence[Any], comm: Ranks) -> Entry:
    """Check all that can be checked of a value without waiting for a device."""
    takes_weights = leaf.kind == NUMBER and leaf.rule.takes_weights
    if not takes_weights and type(weight) in _ARRAY_WEIGHTS and weight.shape:
        weight = None
    what = repr(leaf.name)
    if leaf.kind != NUMBER:
        value = np.array([str.__str__(value)] if leaf.kind == STRING else [], object)
    elif not (masks and type(value) is np.ndarray and value.dtype.hasobject):
        # An array of objects may hold anything where its mask is false, so it is checked later.
        value = locate(what, value, comm)
    check_weight_fits(what, value, weight)
    entry = Entry(
        leaf, value, weight, is_unread=type(value) is LocalShards or type(weight) is LocalShards
    )
    if masks and leaf.kind == NUMBER and value.shape:  # A single number describes all envs.
        entry.masks = [_located_mask(what, mask, entry) for mask in masks]
        entry.is_unread |= LocalShards in map(type, entry.masks)
        if not entry.is_unread:
            _resolve(entry)
    return entry


def _located_mask(what: str, mask: Any, entry: Entry) -> Any:
    located = locate(f"The mask of {what}", mask, None)
    if located.shape != entry.value.shape[:1]:
        raise ValueError(
            f"{what} has shape {entry.value.shape}, but a mask beside it or above it, whose key "
            f"starts with '_', has shape {located.shape}. If that is no mask, give it another key."
        )
    if not (as_shards(located).is_whole() and as_shards(entry.value).is_whole()):
        raise ValueError(f"{what} or its mask is spread over processes. Pass the mask as weight.")
    return located


def _resolve(entry: Entry) -> None:
    """Bring an entry whose shards are on the host to one array and its weight."""
    array, weight = own_values(as_shards(entry.value), entry.weight)
    if entry.masks:
        rows = np.all([paste(as_shards(mask)) for mask in entry.masks], axis=0)
        picked = as_array(repr(entry.leaf.name), array[rows])
        if isinstance(weight, Weights):  # Objects may have turned out to be arrays.
            new_axes = tuple(range(array.ndim, picked.ndim))
            weight = weight._replace(array=np.expand_dims(spread(weight, array)[rows], new_axes))
        array = picked
    entry.value, entry.weight, entry.is_unread = array, weight, False


def _row_shapes(entry: Entry) -> Iterator[tuple[Key, Shape]]:
    """The keys that take the entry's rows, with the shape of one."""
    local = as_shards(entry.value)
    for key, view in entry.leaf.views.items():
        if view.traits.form is Form.VALUES:
            continue
        if view.traits.keeps > 1 and not local.has_whole_rows():
            raise ValueError(
                f"{key.name!r} is sharded along a later axis, so no rank has whole rows to "
                "keep. Shard it along its first axis only."
            )
        # An empty list fits any rows, and so do single numbers that are all NaN or masked.
        if len(local.shape) > 1:
            yield key, local.shape[1:]
        elif view.traits.form is Form.RAW or entry.is_unread:
            if local.shape != (0,) and local.shards:
                yield key, ()
        elif any(len(block.values) for block in present_blocks(entry.value, entry.weight)):
            yield key, ()


def _keep_on_host(entry: Entry) -> int:
    """Make an entry on the host independent of the caller's arrays. Return about its bytes."""
    array = entry.value
    weight = entry.weight
    rule = entry.leaf.rule
    if array.size > BLOCK and array.size > rule.keeps:
        entry.value = summarise(entry.leaf, array, weight)
        entry.weight = None
        return _BYTES_PER_SLOT * (_SLOTS_PER_KEY + int(rule.keeps))
    if not isinstance(weight, Weights):
        entry.value = array.copy()
    elif weight.is_mask and rule.is_simple:
        entry.value = array[spread(weight, array).astype(bool, copy=False)]
        entry.weight = None
    else:
        entry.value = array.copy()
        entry.weight = weight._replace(array=weight.array.copy())
    return int(len(array[0]) if entry.leaf.kind == STRING else 8 * entry.value.size)


def _keep_unread(entries: Sequence[Entry]) -> int:
    """Copy the arrays of entries where they are. Return about how many bytes those take."""
    for entry in entries:
        entry.value = as_shards(entry.value)
        entry.masks = list(map(as_shards, entry.masks))
        if isinstance(entry.weight, Weights):
            entry.weight = as_shards(entry.weight.array)
    shards = _shards_of(entries)
    size = sum(math.prod(each.array.shape) * each.array.dtype.itemsize for each in shards)
    hold(shards)
    return int(size + _BYTES_PER_SLOT * _SLOTS_PER_ENTRY * len(shards))


def _shards_of(entries: Iterable[Entry]) -> list[Shard]:
    """Each shard once, although the entries of a call have one weight."""
    parts = [part for entry in entries for part in (entry.value, entry.weight, *entry.masks)]
    on_devices = {id(part): part for part in parts if type(part) is LocalShards}
    return [shard for local in on_devices.values() for shard in local.shards]


def _read(entries: Sequence[Entry], are_held: bool) -> None:
    """Bring entries to the host, and finish checking them. It can be done again."""
    unread = [entry for entry in entries if entry.is_unread]
    fetch(_shards_of(unread), are_held=are_held)
    for entry in unread:
        _resolve(entry)


def _read_or_drop(entries_of_calls: Sequence[Sequence[Entry]], are_held: bool) -> dict[int, str]:
    """Read all calls, and say by their indices why any had a bad weight or a failed computation."""
    try:
        _read([entry for entries in entries_of_calls for entry in entries], are_held)
    except Exception:
        faults = {}
        for index, entries in enumerate(entries_of_calls):
            try:
                _read(entries, are_held)
            except Exception as error:
                faults[index] = str(error)
        if not faults:  # No call is to blame, so it was a signal handler's error.
            raise
        return faults
    return {}
