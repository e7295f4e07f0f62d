"""Which reducer each key gets, and which keys can stand together in one result."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rlmetrics._base.checks import describe
from rlmetrics.reducers.base import Form, Reducer, Traits, hidden_settings
from rlmetrics.reducers.basic import Max, Mean, Min
from rlmetrics.reducers.recent import Last
from rlmetrics.trees import Path, check_depth, name_of, same_name_error

Rule = Reducer | Mapping[str, "Rule"]

# Each pattern with its rule as text: what one worker tells another about its rules.
Labels = tuple[tuple[str, str], ...]

# What a name can stand for, in the words that errors use. The first three are the kinds of leaf.
NONE = "None"
NUMBER = "a number"
STRING = "a string"
_BRANCH = "a dict"
_VIEW = "a view"


class Key(NamedTuple):
    """One result: a leaf under its reducer, or under one of the views of its rule."""

    path: Path
    kind: str
    view: str | None = None  # None unless the rule is a dict.

    @property
    def name(self) -> str:
        """The leaf's name."""
        return name_of(self.path)

    @property
    def result_path(self) -> Path:
        return self.path if self.view is None else (*self.path, self.view)


class View(NamedTuple):
    """One reducer of a rule, as it was when the rules were read."""

    reducer: Reducer
    traits: Traits
    text: str  # Its `repr`.
    settings: str = ""  # The attributes that its `repr` leaves out.

    @property
    def label(self) -> str:
        return f"{self.text} with {self.settings}" if self.settings else self.text


def label_of(views: Mapping[str | None, View]) -> str:
    """How errors and `repr` show the rule that has these views."""
    if None in views:
        return views[None].label
    return "{" + ", ".join(f"{name!r}: {view.label}" for name, view in views.items()) + "}"


class CheckedRule:
    """The views of a rule by their names, and what they have in common."""

    def __init__(self, views: dict[str | None, View]) -> None:
        self.views = views
        self.label = label_of(views)
        forms = {view.traits.form for view in views.values()}
        # Our own reducers cannot fail, so their work may be put off.
        self.is_built_in = all(view.reducer._is_built_in() for view in views.values())
        # A simple rule is ours, and cares about neither the shape nor the dtype of a value.
        self.is_simple = self.is_built_in and forms == {Form.VALUES}
        self.is_mean = self.is_simple and all(type(view.reducer) is Mean for view in views.values())
        self.is_labelled = any(view.traits.labelled for view in views.values())
        self.takes_weights = forms != {Form.RAW}
        self.keeps = max(view.traits.keeps for view in views.values())


@dataclasses.dataclass(slots=True)
class Leaf:
    """A path and a kind, with their rule."""

    path: Path
    kind: str
    name: str
    rule: CheckedRule
    views: dict[Key, View]


class Rules:
    """The user's rules, then `more_defaults`, then the defaults. It never changes."""

    def __init__(
        self, rules: Mapping[str, Rule] | None, more_defaults: Mapping[str, Rule] = {}
    ) -> None:
        if not isinstance(rules, Mapping | None):
            raise TypeError(f"rules must map patterns to reducers, got {describe(rules)}.")
        self.given = {
            _checked_pattern(pattern): _copied(pattern, rule, ())
            for pattern, rule in (rules or {}).items()
        }
        in_order = [*_expanded(self.given), *more_defaults.items()]
        self._rules = [checked_rule(rule) for _, rule in in_order]
        self._patterns = tuple(pattern for pattern, _ in in_order)
        self.labels: Labels = tuple(zip(self._patterns, [rule.label for rule in self._rules]))
        self.leaf = functools.lru_cache(1 << 14)(self._leaf)
        self.view = functools.lru_cache(1 << 14)(self._view)

    def _leaf(self, path: Path, kind: str) -> Leaf:
        name = name_of(path)
        if kind != NUMBER:
            rule = _FOR_NON_NUMBERS[kind]
        elif (index := first_match(self._patterns, name)) is not None:
            rule = self._rules[index]
        else:
            rule = _default_rule(name)
        views = {Key(path, kind, view_name): view for view_name, view in rule.views.items()}
        return Leaf(path, kind, name, rule, views)

    def _view(self, key: Key) -> View:
        return self.leaf(key.path, key.kind).views[key]


def label_for(labels: Labels, name: str) -> str:
    """The label of the rule that another worker, which sent these `labels`, gives to a name."""
    index = first_match(tuple(pattern for pattern, _ in labels), name)
    return _default_rule(name).label if index is None else labels[index][1]


def _checked_pattern(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise TypeError(f"A pattern in rules must be a string, got {describe(pattern)}.")
    if not pattern or pattern.endswith("/"):
        raise ValueError(f"A pattern must end in a key, got {pattern!r}. Try {pattern + '**'!r}.")
    compile_pattern(pattern)
    return str.__str__(pattern)


def _copied(pattern: str, rule: object, keys: tuple[str, ...]) -> Rule:
    """Check the part of a pattern's rule that is under `keys`, and copy its dicts."""
    what = f"The rule for {pattern!r}" + "".join(f" at {key!r}" for key in keys)
    if isinstance(rule, Reducer):
        return rule
    # Below a wildcard there is no one branch, so a dict there can only be views.
    if not isinstance(rule, Mapping) or any(map(_has_wildcard, [pattern, *keys][:-1])):
        hint = f" Write {rule.__name__}()." if isinstance(rule, type) else ""
        raise TypeError(f"{what} must be a reducer such as Mean(), got {describe(rule)}.{hint}")
    if not rule:
        raise ValueError(f"{what} must have at least one reducer, got an empty dict.")
    if not all(isinstance(key, str) for key in rule):
        raise TypeError(f"{what} must have strings as its keys, got {describe(list(rule))}.")
    check_depth(keys)
    return {str.__str__(key): _copied(pattern, inner, (*keys, key)) for key, inner in rule.items()}


def _expanded(given: dict[str, Rule]) -> list[tuple[str, Rule]]:
    """The rules for leaves, in the order in which they are tried.

    A pattern with no wildcard may name a branch too. What it says of the leaves below comes after
    the other rules, deepest first, but ahead of a last "**".
    """
    rules = list(given.items())
    catch_all = [rules.pop()] if rules and rules[-1][0] == "**" else []
    below = [each for pattern, rule in rules for each in _rules_below(pattern, rule)]
    below.sort(key=lambda each: (each[0].endswith("/**"), -each[0].strip("/").count("/")))
    return [each for each in (*rules, *below, *catch_all) if fits_a_leaf(each[1])]


def _rules_below(pattern: str, rule: Rule) -> Iterator[tuple[str, Rule]]:
    if _has_wildcard(pattern):
        return
    if isinstance(rule, Reducer):
        yield f"{pattern}/**", rule
        return
    for key, inner in rule.items():
        yield f"{pattern}/{key}", inner
        yield from _rules_below(f"{pattern}/{key}", inner)


def fits_a_leaf(rule: Rule) -> bool:
    """Whether it is a reducer or a flat dict of views, and not only rules for a branch."""
    return isinstance(rule, Reducer) or all(isinstance(view, Reducer) for view in rule.values())


def checked_rule(rule: Any) -> CheckedRule:
    reducers = {None: rule} if isinstance(rule, Reducer) else rule
    views = {
        name: View(reducer, reducer._traits, repr(reducer), ", ".join(hidden_settings(reducer)))
        for name, reducer in reducers.items()
    }
    return CheckedRule(views)


# Strings, and keys that have only had None, go by no pattern. Saved states hold these texts.
TEXT_OF_KIND = {NONE: "None", STRING: "text"}
_FOR_NON_NUMBERS = {
    kind: CheckedRule({None: View(Last(), Last._traits, text)})
    for kind, text in TEXT_OF_KIND.items()
}

_MEAN = checked_rule(Mean())
_EXTREMES = {"min": checked_rule(Min()), "max": checked_rule(Max())}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^-A-Z_.\s]+")


def _default_rule(name: str) -> CheckedRule:
    """An extreme if the key's last word says so, or else its first. Otherwise the mean."""
    words = _WORD.findall(name.rpartition("/")[2]) or [""]
    return _EXTREMES.get(words[-1].lower()) or _EXTREMES.get(words[0].lower(), _MEAN)


# A token is "**/" at the start of a key, or "**", or a class such as "[!ab]", or one character.
_TOKEN = re.compile(r"(?<![^/])\*\*/|\*\*|\[!?[^\]/]+\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@functools.lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Translate a glob to an expression that matches the whole of each name that the glob fits."""
    start = "" if pattern.startswith("/") else _WILDCARDS["**/"]
    body = "".join(map(_translate, _TOKEN.findall(pattern.removeprefix("/"))))
    try:
        return re.compile(start + body, re.DOTALL)
    except re.error as error:
        raise ValueError(f"The pattern {pattern!r} is not a valid glob: {error.msg}.") from None


def _translate(token: str) -> str:
    if token in _WILDCARDS:
        return _WILDCARDS[token]
    if len(token) == 1 or token == "[!]":  # A class that excludes nothing is plain text.
        return re.escape(token)
    members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"[^/{members}]" if token.startswith("[!") else f"[{members}]"


def _has_wildcard(pattern: str) -> bool:
    """Whether it has a "*", a "?" or a class, which is the only other long token."""
    return any(token in _WILDCARDS or len(token) > 1 for token in _TOKEN.findall(pattern))


def first_match(patterns: Iterable[str], name: str) -> int | None:
    """The index of the first pattern that fits `name`."""
    for index, pattern in enumerate(patterns):
        if compile_pattern(pattern).fullmatch(name):
            return index
    return None


class ClashError(ValueError):
    """A key does not go with an earlier one, by its name, its kind or the shape of its rows."""


class _Claim(NamedTuple):
    path: Path
    kind: str
    where: str  # Such as "on rank 2".


class Names:
    """The names that keys have claimed, and those of the branches above them.

    No two paths may have one name, and a name has one kind. Only None gives way to any other.
    """

    def __init__(self) -> None:
        self._claims: dict[str, _Claim] = {}

    def claim(self, keys: Iterable[Key], where: str) -> None:
        """Claim the names of `keys`, or raise `ClashError` with `where` each side was seen."""
        for key in keys:
            self._claim(key.path, key.kind, where)
            if key.view is not None:
                self._claim(key.result_path, _VIEW, where)

    def _claim(self, path: Path, kind: str, where: str) -> None:
        name = name_of(path)
        earlier = self._claims.get(name)
        if earlier is None:
            if len(path) > 1 and kind != _VIEW:  # Above a view is its leaf, which is no branch.
                self._claim(path[:-1], _BRANCH, where)
        elif earlier.path != path:
            paths = f"{list(earlier.path)} {earlier.where} and {list(path)} {where}"
            raise ClashError(*same_name_error(name, paths).args)
        elif kind in (earlier.kind, NONE):
            return
        elif earlier.kind != NONE:
            raise ClashError(
                f"{name!r} is {earlier.kind} {earlier.where} but {kind} {where}. "
                "Give one of them another key."
            )
        self._claims[name] = _Claim(path, kind, where)  # The name was free, or only had None.
