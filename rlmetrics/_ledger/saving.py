"""A ledger as plain types, and back."""

from collections.abc import Callable
from typing import Any

from rlmetrics._base.checks import in_context
from rlmetrics._ledger.keys import NOTHING, NUMBER, TEXT, keys_at
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.rules import Rules, label_of
from rlmetrics.trees import name_of

_KINDS = {"None": NOTHING, "text": TEXT}  # Any other label is the repr of a reducer.


def save_ledger(ledger: Ledger, encode: Callable[[Any], Any]) -> list[dict[str, Any]]:
    entries = []
    for slot, key in ledger.keys.items():
        try:
            partial = encode(ledger.partials[slot])
        except TypeError as error:
            raise in_context(repr(key.name), error) from None
        (path, kind), view = key.address, key.view
        nans = ledger.nans.get(key.name, 0) if kind == NUMBER else 0
        entry = {"path": list(path), "reducer": view.text, "partial": partial, "nans": nans}
        entry |= {} if view.name is None else {"view": view.name}
        entries.append(entry | ({"settings": view.settings} if view.settings else {}))
    return entries


def load_ledger(
    entries: list[dict[str, Any]], rules: Rules, decode: Callable[[Any], Any], check: bool
) -> Ledger:
    """Read what `save_ledger` wrote, if `rules` give each key and view the reducer that it had."""
    ledger = Ledger()
    for entry in entries:
        path, text, view = tuple(entry["path"]), entry["reducer"], entry.get("view")
        keys = keys_at(rules, (path, _KINDS.get(text, NUMBER))).values()
        key = next((key for key in keys if key.view.name == view), None)
        if key is None or (
            check
            and not (
                text in (key.view.text, repr(key.reducer))
                and entry.get("settings") in (None, key.view.settings)
            )
        ):
            was = f"{text} with {entry['settings']}" if "settings" in entry else text
            now = label_of(tuple(key.view for key in keys)) if key is None else key.view.label()
            raise ValueError(
                f"This state was made under other rules: "
                f"{name_of(path if view is None else (*path, view))!r} was reduced by {was}, "
                f"and now by {now}."
            )
        ledger.keys[key.slot], ledger.partials[key.slot] = key, decode(entry["partial"])
        ledger.nans |= {key.name: entry["nans"]} if entry["nans"] else {}
    return ledger
