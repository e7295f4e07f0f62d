"""Choose each key's reducer by the first pattern that matches its name."""

import functools
import re
from collections.abc import Mapping, Sequence

from rlmetrics._base.checks import describe
from rlmetrics.reducers.base import Reducer
from rlmetrics.reducers.basic import Max, Mean, Min

# Each pattern with the repr of its reducer: what one rank tells another about its rules.
Labels = tuple[tuple[str, str], ...]

_DEFAULTS: dict[str, Reducer] = {
    **dict.fromkeys(["min_*", "*_min", "min"], Min()),
    **dict.fromkeys(["max_*", "*_max", "max"], Max()),
    "**": Mean(),
}

_TOKEN = re.compile(r"(?<![^/])\*\*/|\*\*|\[!?[^\]/]+\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@functools.lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Translate a glob to an expression that matches the whole of each name that the glob fits."""
    start = "" if pattern.startswith("/") else "(?:.*/)?"
    body = "".join(map(_translate, _TOKEN.findall(pattern.removeprefix("/"))))
    try:
        return re.compile(start + body, re.DOTALL)
    except re.error as error:
        raise ValueError(f"The pattern {pattern!r} is not a valid glob: {error.msg}.") from None


def _translate(token: str) -> str:
    if token in _WILDCARDS:
        return _WILDCARDS[token]
    if len(token) == 1 or token == "[!]":
        return re.escape(token)
    members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"[^/{members}]" if token[1] == "!" else f"[{members}]"


def _first_match(labels: Sequence[tuple[str, str]], name: str) -> int:
    return next(i for i, (glob, _) in enumerate(labels) if compile_pattern(glob).fullmatch(name))


def label_for(labels: Labels, name: str) -> str:
    """The repr of the reducer that the rules with these `labels` give to `name`."""
    return labels[_first_match(labels, name)][1]


class Rules:
    """The user's rules, then `extra`, then the defaults."""

    def __init__(
        self, rules: Mapping[str, Reducer] | None, extra: Mapping[str, Reducer] | None = None
    ) -> None:
        if not isinstance(rules, Mapping | None):
            raise TypeError(f"rules must map patterns to reducers, got {describe(rules)}.")
        ordered = [*(rules or {}).items(), *(extra or {}).items(), *_DEFAULTS.items()]
        for pattern, reducer in ordered:
            _check_rule(pattern, reducer)
        labels = tuple((str.__str__(pattern), repr(reducer)) for pattern, reducer in ordered)
        self.labels: Labels = labels
        # Bounded, for runs that make up new keys without end.
        self.reducer_for = functools.lru_cache(maxsize=1 << 17)(
            lambda name: ordered[_first_match(labels, name)][1]
        )


def _check_rule(pattern: object, reducer: object) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"A pattern in rules must be a string, got {describe(pattern)}.")
    if not pattern or pattern.endswith("/"):
        raise ValueError(f"A pattern must end in a key, got {pattern!r}. Try {pattern + '**'!r}.")
    compile_pattern(pattern)
    if not isinstance(reducer, Reducer):
        hint = f" Write {reducer.__name__}()." if isinstance(reducer, type) else ""
        raise TypeError(
            f"The rule for {pattern!r} must be a reducer such as Mean(), "
            f"got {describe(reducer)}.{hint}"
        )
