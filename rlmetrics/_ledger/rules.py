"""Choose each key's reducer by the first pattern that matches its name."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rlmetrics._base.checks import describe
from rlmetrics._reduction.patterns import compile_pattern
from rlmetrics.reducers.base import Reducer, hidden_settings
from rlmetrics.reducers.basic import Max, Mean, Min

Rule = Reducer | Mapping[str, Reducer]

# Each pattern with the label of its rule: what one rank tells another about its rules.
Labels = tuple[tuple[str, str], ...]

_DEFAULTS: dict[str, Reducer] = {
    **dict.fromkeys(["min_*", "*_min", "min"], Min()),
    **dict.fromkeys(["max_*", "*_max", "max"], Max()),
    "**": Mean(),
}


@functools.lru_cache(maxsize=64)
def _any_of(labels: Labels) -> re.Pattern[str]:
    return re.compile(
        "|".join(f"({compile_pattern(glob).pattern})" for glob, _ in labels), re.DOTALL
    )


def _first_match(labels: Labels, name: str) -> int:
    match: Any = _any_of(labels).fullmatch(name)  # The last of the defaults matches every name.
    return int(match.lastindex) - 1


def label_for(labels: Labels, name: str) -> str:
    """The label of the rule that the rules with these `labels` give to `name`."""
    return labels[_first_match(labels, name)][1]


class View(NamedTuple):
    """One reducer of a rule, as it was when the rules were read."""

    name: str | None  # None unless the rule is a dict.
    reducer: Reducer
    text: str
    settings: str

    @classmethod
    def of(cls, name: str | None, reducer: Reducer) -> "View":
        return cls(name, reducer, repr(reducer), ", ".join(hidden_settings(reducer)))

    def label(self) -> str:
        return f"{self.text} with {self.settings}" if self.settings else self.text


def label_of(views: tuple[View, ...]) -> str:
    if views[0].name is None:
        return views[0].label()
    return "{" + ", ".join(f"{view.name!r}: {view.label()}" for view in views) + "}"


class Rules:
    """The user's rules, then `extra`, then the defaults."""

    def __init__(self, rules: Mapping[str, Rule] | None, extra: Mapping[str, Rule] = {}) -> None:
        if not isinstance(rules, Mapping | None):
            raise TypeError(f"rules must map patterns to reducers, got {describe(rules)}.")
        own = [_read_rule(*rule) for rule in (*(rules or {}).items(), *extra.items())]
        self.given = {
            p: v[0].reducer if v[0].name is None else {w.name: w.reducer for w in v} for p, v in own
        }
        self._views = [views for _, views in own + _READ_DEFAULTS]
        self.labels: Labels = tuple((p, label_of(views)) for p, views in own + _READ_DEFAULTS)

    def views_for(self, name: str) -> tuple[View, ...]:
        return self._views[_first_match(self.labels, name)]


def _read_rule(pattern: object, rule: object) -> tuple[str, tuple[View, ...]]:
    if not isinstance(pattern, str):
        raise TypeError(f"A pattern in rules must be a string, got {describe(pattern)}.")
    if not pattern or pattern.endswith("/"):
        raise ValueError(f"A pattern must end in a key, got {pattern!r}. Try {pattern + '**'!r}.")
    compile_pattern(pattern)
    what = f"The rule for {pattern!r}"
    if not isinstance(rule, Mapping):
        return str.__str__(pattern), (_read_view(what, None, rule),)
    if not rule:
        raise ValueError(f"{what} must have at least one reducer, got an empty dict.")
    if not all(isinstance(name, str) for name in rule):
        raise TypeError(f"{what} must have strings as its keys, got {describe([*rule])}.")
    views = (_read_view(f"{what} at {n!r}", str.__str__(n), each) for n, each in rule.items())
    return str.__str__(pattern), tuple(views)


def _read_view(what: str, name: str | None, reducer: object) -> View:
    if not isinstance(reducer, Reducer):
        hint = f" Write {reducer.__name__}()." if isinstance(reducer, type) else ""
        raise TypeError(f"{what} must be a reducer such as Mean(), got {describe(reducer)}.{hint}")
    return View.of(name, reducer)


_READ_DEFAULTS = [_read_rule(*rule) for rule in _DEFAULTS.items()]
