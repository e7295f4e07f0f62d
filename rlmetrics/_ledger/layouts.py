"""The fast path: recognise a call by its keys, and pack all its plain numbers at one stroke.

A reader takes the values of a dict. It raises one of `MISFITS` if they are not like those that it
was made for. Nothing here checks input for the caller.
"""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rlmetrics._base.arrays import NUMBER_TYPES, WHOLE_TYPES
from rlmetrics._base.frameworks import framework_of
from rlmetrics._ledger.keys import Known, Leaf
from rlmetrics._ledger.tape import BLANK, FLOAT, WHOLE, pack_code, packer

Reader = Callable[[Iterable[Any]], Any]
Rest = list[tuple[int, Leaf]]  # The leaves that are no plain numbers, each with its place.

# The codes, the reader and the rest. The reader gives the numbers, and if there is a rest, all the
# leaves' values too.
Layout = tuple[bytes, Reader, Rest]

MISFITS = LookupError, TypeError, struct.error

_SORT_OF = {kind: WHOLE if kind in WHOLE_TYPES else FLOAT for kind in NUMBER_TYPES}
_CODE_ENDS = {kind: pack_code(0, sort)[4:] for kind, sort in _SORT_OF.items()}
_LEVELS = 4
_MOST_LAYOUTS = 512
_END = object()  # No user has it, so no two layouts have one signature.


def find(known: Known, tree: dict[Any, Any], walk: Any) -> tuple[Layout, Any] | None:
    """The layout of `tree` and what it reads, where the last dict with that first key had another.

    A new layout comes from `walk`, the plain path to the leaves and their values.
    """
    keys, row = [*tree], [*tree.values()]
    if len(known.layouts) > _MOST_LAYOUTS // 2:  # Keys keep changing, so learning may not pay.
        with contextlib.suppress(*MISFITS):
            types = tuple(map(type, row))
            parts = [known.float_code(k)[:4] + _CODE_ENDS[kind] for k, kind in zip(keys, types)]
            return (b"".join(parts), list, []), packer(types)(*row)
    signature, levels = [*keys], list[list[Any]]()
    while dict in map(type, row) and len(levels) < _LEVELS:
        above, row, level = row, [], []
        for value in above:
            inner = [*value] if type(value) is dict else None
            level.append(inner)
            signature += (_END, _END) if inner is None else (_END, *inner, None)
            row += (value,) if inner is None else value.values()
        levels.append(level)
    # With the keys' types, since a plain 1 would also be found by 1.0 and True.
    full = *signature, _END, *map(type, signature), *map(type, row)
    layout = known.layouts.get(full)
    if layout is None:
        leaves, values = walk(tree, None)
        if [*map(id, row)] != [*map(id, values)]:  # It has branches other than dicts.
            return None
        codes, read, rest = learn(leaves, row)
        for level in reversed(levels):
            read = _read_below(level, read)
        layout = codes, read, rest
        if len(known.layouts) >= _MOST_LAYOUTS:
            known.layouts = {}
        known.layouts[full] = layout
    has_room = len(known.latest) < len(known.by_index) + _MOST_LAYOUTS
    if keys and has_room and {str, object, type(None)}.issuperset(map(type, signature)):
        known.latest[keys[0]] = keys, *layout
    try:
        return layout, layout[1](tree.values())
    except MISFITS:
        known.layouts.pop(full, None)
        return None


def blank(leaves: list[Leaf]) -> tuple[bytes, Rest]:
    """The codes and the rest of a call none of whose numbers go on the tape."""
    return b"".join([pack_code(leaf.number, BLANK) for leaf in leaves]), [*enumerate(leaves)]


def learn(leaves: list[Leaf], row: Sequence[Any]) -> Layout:
    """The layout of leaves with values like `row`."""
    types = [*map(type, row)]
    frameworks = [x.taped and framework_of(kind) for x, kind in zip(leaves, types)]
    if framework := next(filter(None, frameworks), None):
        places = [
            at for at, each in enumerate(frameworks) if each is framework and not row[at].shape
        ]
        convert = (
            framework.scalars if len(places) == len(row) else _only_at(places, framework.scalars)
        )
        with contextlib.suppress(*MISFITS):
            converted = [*convert(row)]
            if places and all(type(converted[at]) in NUMBER_TYPES for at in places):
                codes, read, rest = learn(leaves, converted)
                return codes, lambda values: read(convert(values)), rest
    plain = [x.taped and kind in NUMBER_TYPES for x, kind in zip(leaves, types)]
    sorts = [_SORT_OF[kind] if is_plain else BLANK for is_plain, kind in zip(plain, types)]
    codes = b"".join([pack_code(leaf.number, sort) for leaf, sort in zip(leaves, sorts)])
    rest = [(at, leaf) for at, leaf in enumerate(leaves) if not plain[at]]
    pack = packer(tuple([kind if is_plain else float for is_plain, kind in zip(plain, types)]))
    if not rest and types.count(float) == len(types):
        return codes, read_floats(len(types)), rest

    def read_alike(values: Iterable[Any]) -> Any:
        row = [*values]
        if [*map(type, row)] != types:
            raise TypeError
        if not rest:
            return pack(*row)
        numbers = row.copy()
        for at, _ in rest:
            numbers[at] = 0.0
        return pack(*numbers), row

    return codes, read_alike, rest


def _only_at(places: list[int], convert: Reader) -> Reader:
    def convert_some(values: Iterable[Any]) -> Any:
        row = [*values]
        for at, number in zip(places, convert([row[at] for at in places])):
            row[at] = number
        return row

    return convert_some


@functools.lru_cache(maxsize=64)
def read_floats(count: int) -> Reader:
    # The method returns a float as it is and refuses anything else: a check and a copy in one pass.
    pack, check = packer((float,) * count), float.conjugate

    def read_one(values: Iterable[Any]) -> bytes:
        (value,) = values
        return pack(check(value))

    return read_one if count == 1 else lambda values: pack(*map(check, values))


def _read_below(all_keys: list[Any], read: Reader) -> Reader:
    """Opens the values that were dicts, each of which must have the keys that it had."""

    def read_below(values: Iterable[Any]) -> Any:
        row: list[Any] = []
        for value, keys in zip(values, all_keys):
            if keys is None:
                row.append(value)
            elif type(value) is dict and [*value] == keys:
                row += value.values()
            else:
                raise TypeError
        return read(row)

    return read_below
