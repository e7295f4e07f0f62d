"""Choose each key's reducer by the first pattern that matches its name."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rlmetrics._base.checks import describe
from rlmetrics._engine.rules import NONE, NUMBER, STRING, Key, compile_pattern
from rlmetrics.reducers.base import Form, Reducer, Traits, hidden_settings
from rlmetrics.reducers.basic import Max, Mean, Min
from rlmetrics.reducers.recent import Last
from rlmetrics.trees import Path, name_of

Rule = Reducer | Mapping[str, Reducer]

# Each pattern with the label of its rule: what one worker tells another about its rules.
Labels = tuple[tuple[str, str], ...]


class View(NamedTuple):
    """One reducer of a rule, as it was when the rules were read."""

    name: str | None  # None unless the rule is a dict.
    reducer: Reducer
    traits: Traits
    text: str  # Its `repr`.
    settings: str  # The attributes that its `repr` leaves out.

    @property
    def label(self) -> str:
        return f"{self.text} with {self.settings}" if self.settings else self.text


class CheckedRule(NamedTuple):
    """The views of a rule, and what they have in common."""

    views: dict[str | None, View]
    is_built_in: bool  # No reducer can fail, so its work may be put off.
    is_simple: bool  # It is built in, and no reducer cares about the shape or dtype of a value.
    is_mean: bool  # It is simple, and has only means.
    takes_weights: bool  # False if all reducers take raw rows, as `Concat` does.

    @classmethod
    def of(cls, *views: View) -> "CheckedRule":
        forms = {view.traits.form for view in views}
        is_built_in = all(view.reducer._is_built_in() for view in views)
        is_simple = is_built_in and forms == {Form.VALUES}
        return cls(
            views={view.name: view for view in views},
            is_built_in=is_built_in,
            is_simple=is_simple,
            is_mean=is_simple and all(type(view.reducer) is Mean for view in views),
            takes_weights=forms != {Form.RAW},
        )

    def as_given(self) -> Rule:
        if None in self.views:
            return self.views[None].reducer
        return {str(name): view.reducer for name, view in self.views.items()}


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Leaf:
    """A path and a kind, with their rule. Leaves compare by identity, which is quick to hash."""

    path: Path
    kind: str
    name: str
    rule: CheckedRule
    keys: dict[Key, View]


class Rules:
    """The user's rules, then `more_defaults`, then the defaults. It never changes."""

    def __init__(
        self, rules: Mapping[str, Rule] | None, more_defaults: Mapping[str, Rule] = {}
    ) -> None:
        if not isinstance(rules, Mapping | None):
            raise TypeError(f"rules must map patterns to reducers, got {describe(rules)}.")
        own = _check_rules(rules or {})
        everything = own + _check_rules(more_defaults) + _DEFAULTS
        self.given = {pattern: rule.as_given() for pattern, rule in own}
        self.labels: Labels = tuple(
            (pattern, label_of(rule.views.values())) for pattern, rule in everything
        )
        self._rules = [rule for _, rule in everything]
        self._expression = _any_of(self.labels)

    def leaf(self, path: Path, kind: str) -> Leaf:
        rule = self._rule(path, kind)
        keys = {Key(path, kind, name): view for name, view in rule.views.items()}
        return Leaf(path, kind, name_of(path), rule, keys)

    def view(self, key: Key) -> View:
        return self._rule(key.path, key.kind).views[key.view]

    def gives_default(self, path: Path) -> bool:
        """Whether none of the user's patterns matches `path`."""
        return _first_match(self._expression, path) >= len(self.given)

    def _rule(self, path: Path, kind: str) -> CheckedRule:
        if kind != NUMBER:
            return _FOR_NON_NUMBERS[kind]
        return self._rules[_first_match(self._expression, path)]


def label_of(views: Iterable[View]) -> str:
    """How errors and `repr` show the rule that has these views."""
    labels = {view.name: view.label for view in views}
    if None in labels:
        return labels[None]
    return "{" + ", ".join(f"{name!r}: {label}" for name, label in labels.items()) + "}"


def label_for(labels: Labels, path: Path) -> str:
    """The label of the rule that the rules with these `labels` give to `path`."""
    _, label = labels[_first_match(_any_of(labels), path)]
    return label


@functools.lru_cache(maxsize=64)
def _any_of(labels: Labels) -> str:
    """One expression for all patterns, with a group for each."""
    return "|".join(f"({compile_pattern(pattern).pattern})" for pattern, _ in labels)


@functools.lru_cache(maxsize=1 << 14)
def _first_match(expression: str, path: Path) -> int:
    """The index of the first pattern in `expression` that matches. Groups count from 1."""
    match = re.fullmatch(expression, name_of(path), re.DOTALL)
    assert match, "The last of the defaults matches every name."
    assert match.lastindex, "Each pattern is a group."
    return match.lastindex - 1


def _check_rules(rules: Mapping[str, Rule]) -> list[tuple[str, CheckedRule]]:
    return [
        (_check_pattern(pattern), _check_rule(pattern, rule)) for pattern, rule in rules.items()
    ]


def _check_pattern(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise TypeError(f"A pattern in rules must be a string, got {describe(pattern)}.")
    if not pattern or pattern.endswith("/"):
        raise ValueError(f"A pattern must end in a key, got {pattern!r}. Try {pattern + '**'!r}.")
    compile_pattern(pattern)
    return str.__str__(pattern)


def _check_rule(pattern: str, rule: object) -> CheckedRule:
    what = f"The rule for {pattern!r}"
    if not isinstance(rule, Mapping):
        return CheckedRule.of(_check_view(what, None, rule))
    if not rule:
        raise ValueError(f"{what} must have at least one reducer, got an empty dict.")
    if not all(isinstance(name, str) for name in rule):
        raise TypeError(f"{what} must have strings as its keys, got {describe(list(rule))}.")
    views = [
        _check_view(f"{what} at {name!r}", str.__str__(name), reducer)
        for name, reducer in rule.items()
    ]
    return CheckedRule.of(*views)


def _check_view(what: str, name: str | None, reducer: object) -> View:
    if not isinstance(reducer, Reducer):
        hint = f" Write {reducer.__name__}()." if isinstance(reducer, type) else ""
        raise TypeError(f"{what} must be a reducer such as Mean(), got {describe(reducer)}.{hint}")
    return View(name, reducer, reducer._traits, repr(reducer), ", ".join(hidden_settings(reducer)))


def _newest_wins(text: str) -> CheckedRule:
    return CheckedRule.of(View(None, Last(), Last._traits, text, settings=""))


_DEFAULTS = _check_rules(
    {
        **dict.fromkeys(["min_*", "*_min", "min"], Min()),
        **dict.fromkeys(["max_*", "*_max", "max"], Max()),
        "**": Mean(),
    }
)

# Strings, and keys that have only had None, go by no pattern. Saved states hold these texts.
TEXT_OF_KIND = {NONE: "None", STRING: "text"}
_FOR_NON_NUMBERS = {kind: _newest_wins(text) for kind, text in TEXT_OF_KIND.items()}
