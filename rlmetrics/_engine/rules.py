"""Patterns and names."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlmetrics.trees import Path, name_of, same_name_error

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


def has_wildcard(pattern: str) -> bool:
    """Whether it has a "*", a "?" or a class, which is the only other long token."""
    return any(token in _WILDCARDS or len(token) > 1 for token in _TOKEN.findall(pattern))


def _translate(token: str) -> str:
    if token in _WILDCARDS:
        return _WILDCARDS[token]
    if len(token) == 1 or token == "[!]":  # A class that excludes nothing is plain text.
        return re.escape(token)
    members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"[^/{members}]" if token.startswith("[!") else f"[{members}]"


# What a name can stand for, in the words that errors use.
NONE = "None"
NUMBER = "a number"
STRING = "a string"
_BRANCH = "a dict"
_VIEW = "a view"


class Key(NamedTuple):
    """One result: a leaf under its reducer, or under one of the views of its rule."""

    path: Path
    kind: str  # NONE, NUMBER or STRING.
    view: str | None = None  # None unless the rule is a dict.

    @property
    def name(self) -> str:
        """The leaf's name."""
        return name_of(self.path)

    @property
    def result_path(self) -> Path:
        return self.path if self.view is None else (*self.path, self.view)


KeysBySource = Sequence[tuple[str, list[Key]]]  # Each with its `where`, such as "on rank 2".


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

    def __len__(self) -> int:
        return len(self._claims)

    def claim(self, keys: Iterable[Key], where: str) -> None:
        """Claim the names of `keys`, or raise `ValueError` with `where` each side was seen."""
        if clash := self.try_claim(keys, where):
            raise clash

    def try_claim(self, keys: Iterable[Key], where: str) -> ValueError | None:
        """As `claim`, but return the error. The keys before the one that clashes stay claimed."""
        for key in keys:
            if clash := self._try_claim(key.path, key.kind, where):
                return clash
            if key.view is not None and (clash := self._try_claim(key.result_path, _VIEW, where)):
                return clash
        return None

    def claim_all(self, keys_by_source: KeysBySource) -> None:
        """`claim` the keys of each source in turn."""
        if clash := self.try_claim_all(keys_by_source):
            raise clash

    def try_claim_all(self, keys_by_source: KeysBySource) -> ValueError | None:
        """As `claim_all`, but return the error."""
        for where, keys in keys_by_source:
            if clash := self.try_claim(keys, where):
                return clash
        return None

    def _try_claim(self, path: Path, kind: str, where: str) -> ValueError | None:
        name = name_of(path)
        earlier = self._claims.get(name)
        if earlier is None:
            # Above a view is its leaf, which is claimed already and is no branch.
            has_parent = len(path) > 1 and kind != _VIEW
            if has_parent and (clash := self._try_claim(path[:-1], _BRANCH, where)):
                return clash
        elif earlier.path != path:
            paths = f"{list(earlier.path)} {earlier.where} and {list(path)} {where}"
            return same_name_error(name, paths)
        elif kind in (earlier.kind, NONE):  # The earlier claim stands.
            return None
        elif earlier.kind != NONE:
            return ValueError(
                f"{name!r} is {earlier.kind} {earlier.where} but {kind} {where}. "
                "Give one of them another key."
            )
        self._claims[name] = _Claim(path, kind, where)  # The name was free, or only had None.
        return None
