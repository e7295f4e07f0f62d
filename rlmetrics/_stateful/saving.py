"""A worker's state as plain types, and back: for `state_dict`, and for pickles and copies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlmetrics._base.checks import in_context
from rlmetrics._base.plain_tuples import without_names
from rlmetrics._engine import states
from rlmetrics._engine.rules import NUMBER, Key
from rlmetrics._reduction.ledger import Ledger
from rlmetrics._reduction.rules import TEXT_OF_KIND, Rules, View, label_of
from rlmetrics._stateful.history import History
from rlmetrics._stateful.worker import Interval, State, new_state
from rlmetrics.comm.protocol import Communicator
from rlmetrics.reducers.base import THIS_WORKER
from rlmetrics.trees import name_of

Entry = Mapping[str, Any]  # One key of a saved ledger, as `_entry` makes it.

_KIND_OF_TEXT = {text: kind for kind, text in TEXT_OF_KIND.items()}  # Any other is a reducer's.


def save(state: State, now: float, encode: Callable[[Any], Any]) -> dict[str, Any]:
    """The three parts of a state dict, from a folded state."""
    ledger = state.interval.ledger
    seconds = float(now - state.interval.since)
    return {
        "shared": {
            "keys": _save_ledger(state.rules, state.carried, encode),
            "rounds": state.history.rounds,
            "skipped_nans": dict(state.skipped_nans),
        },
        "local": _save_ledger(state.rules, ledger, encode),
        "extra": {"seconds": seconds, "merged_seconds": ledger.longest_seconds()},
    }


def from_state_dict(
    saved: Mapping[str, Any], rules: Rules, comm: Communicator, now: float
) -> State:
    """The state for this rank, from a state dict whose envelope has been checked."""
    shared = saved["shared"]
    _check_rules_fit(rules, [*shared["keys"], *saved["local"]])
    carried = _load_ledger(shared["keys"], states.decode)
    interval = _load_interval(saved, now, states.decode)
    if not states.owns(saved, comm):
        interval = Interval(Ledger(), interval.since)
    states.warn_if_inexact(saved, comm, "reduce or log", stacklevel=4)
    history = History(shared["rounds"], loaded=states.digest(shared))
    return new_state(rules, comm, carried, interval, history, dict(shared["skipped_nans"]))


def for_copy(state: State, now: float) -> dict[str, Any]:
    """A folded state in the layout of a state dict, so that a pickle names no private class."""
    return {
        **save(state, now, without_names),
        "history": tuple(state.history),
        "faults": dict(state.interval.ledger.faults),
        "rules": state.rules.given,
        "has_inherited": state.has_inherited,
    }


def from_copy(saved: Mapping[str, Any], comm: Communicator, now: float) -> State:
    """Undo `for_copy`. The communicator is not asked for its rank, as it may have none yet."""
    shared = saved["shared"]
    carried = _load_ledger(shared["keys"], without_names)
    ledger, since = _load_interval(saved, now, without_names)
    interval = Interval(ledger._replace(faults=saved["faults"]), since)
    history = History(*saved["history"])
    rules = Rules(saved["rules"])
    state = new_state(rules, comm, carried, interval, history, shared["skipped_nans"])
    return state._replace(has_inherited=saved.get("has_inherited", False))  # Older pickles lack it.


def _load_interval(saved: Mapping[str, Any], now: float, decode: Callable[[Any], Any]) -> Interval:
    ledger = _load_ledger(saved["local"], decode)
    # Only the longest time of the merged workers is saved, so it gets a number that none has.
    seconds = {THIS_WORKER: saved["extra"]["merged_seconds"]}
    return Interval(ledger._replace(seconds=seconds), since=now - saved["extra"]["seconds"])


def _save_ledger(rules: Rules, ledger: Ledger, encode: Callable[[Any], Any]) -> list[Entry]:
    return [_entry(rules.view(key), key, ledger, encode) for key in ledger.partials]


def _entry(view: View, key: Key, ledger: Ledger, encode: Callable[[Any], Any]) -> Entry:
    try:
        partial = encode(ledger.partials[key])
    except TypeError as error:
        raise in_context(repr(key.name), error) from None
    nans = ledger.nans.get(key.name, 0) if key.kind == NUMBER else 0
    entry = {"path": list(key.path), "reducer": view.text, "partial": partial, "nans": nans}
    if key.view is not None:
        entry["view"] = key.view
    if view.settings:
        entry["settings"] = view.settings
    return entry


def _load_ledger(entries: Sequence[Entry], decode: Callable[[Any], Any]) -> Ledger:
    partials = {_key_of(entry): decode(entry["partial"]) for entry in entries}
    nans = {_key_of(entry).name: entry["nans"] for entry in entries if entry["nans"]}
    return Ledger(partials, nans)


def _key_of(entry: Entry) -> Key:
    kind = _KIND_OF_TEXT.get(entry["reducer"], NUMBER)
    return Key(tuple(entry["path"]), kind, entry.get("view"))


def _check_rules_fit(rules: Rules, entries: Sequence[Entry]) -> None:
    """Raise unless `rules` give each key and view the reducer that it was saved with."""
    for entry in entries:
        key = _key_of(entry)
        views = rules.leaf(key.path, key.kind).rule.views
        if key.view not in views:
            raise _other_rules_error(entry, label_of(views.values()))
        if not _is_same_reducer(entry, views[key.view]):
            raise _other_rules_error(entry, views[key.view].label)


def _is_same_reducer(entry: Entry, view: View) -> bool:
    # The first release saved the `repr` of the moment, which a reducer with a cache may change.
    has_same_text = entry["reducer"] in (view.text, repr(view.reducer))
    return has_same_text and entry.get("settings", view.settings) == view.settings


def _other_rules_error(entry: Entry, label: str) -> ValueError:
    name = name_of(_key_of(entry).result_path)
    was = entry["reducer"]
    if "settings" in entry:
        was += f" with {entry['settings']}"
    return ValueError(
        f"This state was made under other rules: {name!r} was reduced by {was}, and now by {label}."
    )
