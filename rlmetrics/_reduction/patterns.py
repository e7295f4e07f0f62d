"""The globs by which rules pick names."""

import functools
import re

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
