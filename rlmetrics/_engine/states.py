"""Saved states: their format, their checksum, and partials as strict JSON types."""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import describe, in_context
from rlmetrics._engine.fold import summarise
from rlmetrics._engine.ledger import Ledger
from rlmetrics._engine.rules import (
    NUMBER,
    TEXT_OF_KIND,
    CheckedRule,
    Key,
    Leaf,
    Rules,
    checked_rule,
    first_match,
    fits_a_leaf,
)
from rlmetrics.comm.protocol import Communicator
from rlmetrics.moments import Moments
from rlmetrics.reducers.base import Reducer
from rlmetrics.reducers.basic import Max, Mean, Min
from rlmetrics.reducers.quantiles import Quantiles
from rlmetrics.reducers.standing import Lifetime
from rlmetrics.trees import name_of

T = TypeVar("T")

FORMAT = 2

_MOST_LEVELS = 128  # Of lists and objects in a saved value.

_FIELDS = ("format", "kind", "rank", "size", "shared", "local", "extra")


def digest(value: object) -> str:
    """Return a short hash of JSON types, which does not depend on the order of their keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def seal(
    kind: str, comm: Communicator, *, shared: object, local: object, extra: object
) -> dict[str, Any]:
    """Return the state that a `state_dict` gives, with its checksum.

    Args:
        kind: The name of the class whose state it is.
        comm: Gives the rank that saves, and the size of its group.
        shared: What all ranks have alike. Like the next two, it is made of JSON types.
        local: The values that this rank has not shared yet, or something empty.
        extra: Whatever else the class needs.
    """
    state = {
        "format": FORMAT,
        "kind": kind,
        "rank": int(comm.rank),
        "size": int(comm.size),
        "shared": shared,
        "local": local,
        "extra": extra,
    }
    return {**state, "checksum": digest(state)}


def check(kind: str, state: object) -> None:
    """Raise unless `state` is a whole state of `kind` in a format that this release reads."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be what {kind}.state_dict() gave, got {describe(state)}.")
    version = state.get("format")
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"This state has format {version}, which is newer than format {FORMAT}, the newest "
            "that this rlmetrics reads. Upgrade rlmetrics."
        )
    missing = [field for field in (*_FIELDS, "checksum") if field not in state]
    if missing:
        raise ValueError(f"This state is damaged, or not of a {kind}: it lacks {missing}.")
    if not _matches_checksum(state):
        raise ValueError("This state is damaged: its contents do not match its checksum.")
    if state["kind"] != kind:
        raise ValueError(f"This is the state of a {state['kind']}, not of a {kind}.")


def _matches_checksum(state: Mapping[str, Any]) -> bool:
    contents = {field: state[field] for field in _FIELDS}
    try:
        return bool(state["checksum"] == digest(contents))
    except (TypeError, ValueError, RecursionError):  # The contents are not what `seal` takes.
        return False


def deep_copy(original: T, state: object, memo: dict[int, Any]) -> T:
    """What `copy.deepcopy` would make of `original`, if its `__getstate__` gave `state`."""
    twin = object.__new__(type(original))
    memo[id(original)] = twin  # First, since the state may refer back to the original.
    twin.__setstate__(copy.deepcopy(state, memo))  # type: ignore[attr-defined]
    return twin


def owns(state: Mapping[str, Any], comm: Communicator) -> bool:
    """Tell whether the unshared part of `state` belongs to this rank."""
    return bool(state["rank"] == comm.rank)


def check_same_history(kind: str, histories: Sequence[object]) -> None:
    """Raise unless all ranks give the same account of what they have shared so far."""
    for rank, history in enumerate(histories):
        if history != histories[0]:
            raise ValueError(
                f"The {kind} on rank {rank} has another history than the one on rank 0. Every "
                "rank must load a state from the same moment with load_state_dict, or none, and "
                "every rank must reset if one does."
            )


def encode(value: Any, depth: int = 0) -> Any:
    """Return `value` as JSON types. A subclass is refused, since it would not come back as one.

    What JSON lacks becomes an object with one key, its tag, such as `{"tuple": [1, 2]}`. A dict is
    tagged too, so every object in the result is a tag with its body.
    """
    cls = type(value)
    if value is None or cls in (bool, int, str):
        return value
    if cls is float or isinstance(value, np.floating):
        number = float(value)
        return number if math.isfinite(number) else {"float": repr(number)}
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    _check_levels(depth)
    if cls is list:
        return [encode(item, depth + 1) for item in value]
    tag, body = _tagged(value)
    items = encode(body, depth + 1)
    # A set is sorted, so that equal ones give equal checksums.
    return {tag: sorted(items, key=repr) if cls is set else items}


def _tagged(value: Any) -> tuple[str, list[Any]]:
    cls = type(value)
    if cls in (tuple, set):
        return cls.__name__, list(value)
    if cls is dict:
        return "dict", list(map(list, value.items()))
    if cls is np.ndarray and value.dtype.kind in "biufO":
        return "array", [value.dtype.name, list(value.shape), value.ravel().tolist()]
    if cls is Moments:
        return "moments", list(value._parts())
    raise TypeError(
        f"{describe(value)} cannot be saved. Build partials from None, numbers, strings, "
        "numpy arrays, Moments, and plain tuples, lists, sets and dicts."
    )


def _check_levels(depth: int) -> None:
    if depth > _MOST_LEVELS:
        raise ValueError(f"A value in a state may nest at most {_MOST_LEVELS} levels deep.")


def decode(value: Any, depth: int = 0) -> Any:
    """Undo `encode`."""
    if not isinstance(value, list | dict):
        return value
    if isinstance(value, list):
        _check_levels(depth)
        return [decode(item, depth + 1) for item in value]
    [(tag, body)] = value.items()
    return _DECODERS[tag](body if tag == "float" else decode(list(body), depth + 1))


def _decode_array(body: list[Any]) -> Array:
    dtype, shape, elements = body
    return np.array(elements, dtype=dtype).reshape(shape)


def _decode_moments(body: list[Any]) -> Moments:
    return Moments._from_parts(*body)


_DECODERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "array": _decode_array,
    "moments": _decode_moments,
}


SavedKey = Mapping[str, Any]  # An entry of a saved ledger.

_KIND_OF_TEXT = {text: kind for kind, text in TEXT_OF_KIND.items()}  # Any other is a reducer's.


def save_ledger(rules: Rules, ledger: Ledger, encode: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """An entry for each key."""
    entries = []
    for key, partial in ledger.partials.items():
        view = rules.view(key)
        try:
            entry = {"path": list(key.path), "reducer": view.text, "partial": encode(partial)}
        except (TypeError, ValueError) as error:
            raise in_context(repr(key.name), error) from None
        entry["nans"] = ledger.nans.get(key.name, 0) if key.kind == NUMBER else 0
        if key.view is not None:
            entry["view"] = key.view
        if view.settings:
            entry["settings"] = view.settings
        entries.append(entry)
    return entries


def key_of(entry: SavedKey) -> Key:
    kind = _KIND_OF_TEXT.get(entry["reducer"], NUMBER)
    return Key(tuple(entry["path"]), kind, entry.get("view"))


class Loader(NamedTuple):
    """Turns the entries of one state or pickle into ledgers."""

    rules: Rules
    format: int
    decode: Callable[[Any], Any]
    misfits: Literal["raise", "drop", "keep"]  # What to do with a key that has another reducer now.

    def ledger(self, entries: Sequence[SavedKey], *, is_carried: bool) -> Ledger:
        ledger = Ledger()
        for entry in entries:
            key = key_of(entry)
            rule = self.rules.leaf(key.path, key.kind).rule
            partial = self.decode(entry["partial"])
            if _fits(entry, rule):
                partials = {key: _migrated(rule.views[key.view].reducer, partial, self.format)}
            elif self.format == 1 and (old := _reducer_in_format_1(self.rules, entry)):
                result = old.result(_migrated(old, partial, self.format))
                partials = _as_one_value(self.rules.leaf(key.path, key.kind), result, is_carried)
            elif self.misfits == "keep":
                partials = {key: partial}
            elif self.misfits == "drop":
                continue
            else:
                raise _other_rules_error(entry, rule)
            ledger.partials |= partials
            if entry["nans"]:
                ledger.nans[key.name] = entry["nans"]
        return ledger


def _fits(entry: SavedKey, rule: CheckedRule) -> bool:
    """Whether `rule` has the reducer that the entry was saved with."""
    view = rule.views.get(entry.get("view"))
    if view is None or entry.get("settings", view.settings) != view.settings:
        return False
    # The first release saved the `repr` of the moment, which a reducer with a cache may change.
    return entry["reducer"] in (view.text, repr(view.reducer))


def _other_rules_error(entry: SavedKey, rule: CheckedRule) -> ValueError:
    was = entry["reducer"]
    if "settings" in entry:
        was += f" with {entry['settings']}"
    return ValueError(
        f"This state was made under other rules: {name_of(key_of(entry).result_path)!r} was "
        f"reduced by {was}, and now by {rule.label}. To load the other keys, pass strict=False."
    )


# The migration from format 1, which releases 0.1 to 0.3 wrote. It reads the entries of a `Metrics`,
# in a state or a pickle. Nothing else has changed in format 2 but for fields that may be absent.

_DEFAULTS_OF_FORMAT_1 = [
    *[(pattern, Min()) for pattern in ("min_*", "*_min", "min")],
    *[(pattern, Max()) for pattern in ("max_*", "*_max", "max")],
    ("**", Mean()),
]


def migrated_pickle(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A pickle of format 1 has no "format", and one list of entries in place of "parts"."""
    if "format" in saved:
        return saved
    mark = digest([saved["extra"], saved["history"], len(saved["local"])]), 0
    part = {"keys": saved["local"], "faults": saved["faults"], "marks": [], "origin": mark}
    return {**saved, "format": 1, "parts": [part]}


def _migrated(reducer: Reducer, partial: Any, format: int) -> Any:
    """Only the partial of `Quantiles` has changed.

    It was (how many values were -inf, how many inf, the finite minimum, the finite maximum, items,
    counts). With counts of None the items were the finite values. Otherwise they were the codes of
    buckets, sign(x) * (40000 + ceil(ln|x| / ln(1.0099 / 0.9901))), in order.
    """
    inner = reducer._of if isinstance(reducer, Lifetime) else reducer
    if format > 1 or not (isinstance(inner, Quantiles) and isinstance(partial, tuple)):
        return partial
    below, above, low, high, items, counts = partial
    if counts is None:
        counts = np.ones(len(items))
    else:
        logs = (np.abs(items) - 40_000) * math.log(1.0099 / 0.9901) + math.log(0.9901)
        with np.errstate(all="ignore"):
            middles = np.clip(np.sign(items) * np.exp(logs), low, high)
        # One value leaves each outermost bucket, and is replaced by the exact extreme.
        items = np.concatenate([[low], middles, [high]])
        counts = np.concatenate([[1], counts, [1]])
        counts[1] -= 1
        counts[-2] -= 1
    counts = np.concatenate([[below], counts, [above]]).astype(np.int64)
    values = np.concatenate([[-math.inf], items, [math.inf]])[counts > 0]
    extrema = values.min(initial=math.inf), values.max(initial=-math.inf)
    return inner._merge_many([(values, counts[counts > 0], 0, *extrema)])


def _reducer_in_format_1(rules: Rules, entry: SavedKey) -> Reducer | None:
    """The entry's reducer, if format 1 gave it that one by the same rules.

    It had other default rules, and none of its patterns covered a branch.
    """
    given = [(pattern, rule) for pattern, rule in rules.given.items() if fits_a_leaf(rule)]
    patterns, old_rules = zip(*given, *_DEFAULTS_OF_FORMAT_1)
    rule = checked_rule(old_rules[first_match(patterns, key_of(entry).name) or 0])
    return rule.views[entry.get("view")].reducer if _fits(entry, rule) else None


def _as_one_value(leaf: Leaf, result: Any, is_carried: bool) -> dict[Key, Any]:
    """The partials of a leaf that has had `result` as its only value."""
    if isinstance(result, dict):  # Such as that of `Stats`, whose first item is the mean.
        result = next(iter(result.values()))
    found = summarise(leaf, np.asarray(result), None).partials
    partials = {key: found.get(key, view.reducer.empty()) for key, view in leaf.views.items()}
    if not is_carried:
        return partials
    carried = [(key, view) for key, view in leaf.views.items() if view.traits.carried]
    return {key: view.reducer._carried(partials[key]) for key, view in carried}
