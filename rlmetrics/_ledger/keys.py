"""What is known of a key, and the cache that keeps it from one interval to the next."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from rlmetrics._ledger.rules import Rules, View
from rlmetrics._ledger.tape import FLOAT, pack_code
from rlmetrics.reducers.base import Form, Reducer, Traits
from rlmetrics.reducers.basic import Mean
from rlmetrics.reducers.recent import Last
from rlmetrics.trees import Path, name_of

NOTHING, NUMBER, TEXT, BRANCH, VIEW = "None", "a number", "a string", "a dict", "a view"

Address = tuple[Path, str]  # A leaf's path and kind.

# Strings, and keys that have only had None, go by no rule.
_UNRULED = {NOTHING: (View(None, Last(), "None", ""),), TEXT: (View(None, Last(), "text", ""),)}


class Key(NamedTuple):
    """One result: a leaf under its reducer, or under one of the views of its rule."""

    slot: str  # What a ledger files its partial under. It is the same in every process.
    address: Address
    name: str  # The leaf's.
    place: Path  # The result's.
    view: View
    reducer: Reducer
    traits: Traits
    is_mean: bool  # Its partial is two floats, which add up for all keys at once.


class Leaf(NamedTuple):
    address: Address
    name: str
    keys: dict[str, Key]  # By slot.
    built_in: bool
    taped: bool  # Its numbers can go on the tape as they are.
    number: int  # Its index in `Known.by_index`.


class ClashError(ValueError):
    """Two claims on one name, of which the earlier may be out of date."""


class Outline(dict[str, tuple[Path, str, str]]):
    """The path and kind that each name stands for, and the words for where that was seen."""

    def claim(self, path: Path, kind: str, source: str) -> None:
        """Claim `path` and the branches above it."""
        name = name_of(path)
        if name not in self:
            if len(path) > 1 and kind != VIEW:
                self.claim(path[:-1], BRANCH, source)
        else:
            known_path, known_kind, known_source = self[name]
            if known_path != path:
                raise ClashError(
                    f"Two paths have the name {name!r}: {list(known_path)} {known_source} "
                    f"and {list(path)} {source}. Give one of them another key."
                )
            if kind in (known_kind, NOTHING):
                return
            if known_kind != NOTHING:
                raise ClashError(
                    f"{name!r} is {known_kind} {known_source} but {kind} {source}. "
                    "Give one of them another key."
                )
        self[name] = path, kind, source

    def claim_key(self, key: Key, source: str) -> None:
        self.claim(*key.address, source)
        if key.view.name is not None:
            self.claim(key.place, VIEW, source)


@functools.lru_cache(maxsize=1 << 14)
def slot_of(address: Address, view: str | None) -> str:
    return repr((*address, view))


def keys_at(rules: Rules, address: Address) -> dict[str, Key]:
    (path, kind), keys = address, {}
    name = name_of(path)
    for view in _UNRULED.get(kind) or rules.views_for(name):
        slot, reducer, traits = slot_of(address, view.name), view.reducer, view.reducer._traits
        place = path if view.name is None else (*path, view.name)
        is_mean = (
            isinstance(reducer, Mean) and reducer._is_built_in() and traits.form is Form.VALUES
        )
        keys[slot] = Key(slot, address, name, place, view, reducer, traits, is_mean)
    return keys


class Known:
    """The leaves that have been seen, no two of which clash. So a known leaf needs no check.

    It may still have leaves that are in no ledger. After a clash, or once it is too large, its
    owner starts a new one from the `live` keys.
    """

    def __init__(self, rules: Rules, live: Iterable[Key] = ()) -> None:
        self.rules = rules
        self.outline = Outline()
        self.by_address: dict[Address, Leaf] = {}
        self.by_index: list[Leaf] = []
        self.float_codes: dict[str, bytes] = {}  # Those of the taped leaves at the top level.
        self.float_code = self.float_codes.__getitem__
        self.layouts: dict[tuple[Any, ...], Any] = {}  # What `layouts` and `fold` made of them.
        self.latest: dict[str, Any] = {}  # For each first key, the last keys with their layout.
        self.plan: Any = None
        self.admit(live)

    def admit(self, live: Iterable[Key]) -> bool:
        """Learn keys that are in a ledger already, and tell whether all of them fit."""
        addresses = dict.fromkeys(key.address for key in live)
        for address in addresses:
            # Values that came while a reduce waited may clash with its outcome. The next says so.
            with contextlib.suppress(ClashError):
                self.leaf(address, "in earlier values")
        return addresses.keys() <= self.by_address.keys()

    def leaf(self, address: Address, source: str) -> Leaf:
        if address in self.by_address:
            return self.by_address[address]
        (path, kind), keys = address, keys_at(self.rules, address)
        for key in keys.values():
            self.outline.claim_key(key, source)
        built_in = all(key.reducer._is_built_in() for key in keys.values())
        flat = all(key.traits.form is Form.VALUES for key in keys.values())
        index, taped = len(self.by_index), built_in and flat and kind == NUMBER
        leaf = Leaf(address, name_of(path), keys, built_in, taped, index)
        self.by_index += [leaf]
        self.by_address[address] = leaf
        if taped and path == (leaf.name,):
            self.float_codes[leaf.name] = pack_code(index, FLOAT)
            self.latest[leaf.name] = None, None, None, None
        return leaf
