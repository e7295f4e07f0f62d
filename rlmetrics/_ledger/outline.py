"""Which path and kind of value each name stands for, so that clashes are caught."""

from rlmetrics.trees import Path, name_of

# One letter each, so that the kinds of a table's keys travel as one string.
NOTHING, NUMBER, TEXT, BRANCH = "0", "n", "t", "b"
_WORDS = {NUMBER: "a number", TEXT: "a string", BRANCH: "a dict"}

Outline = dict[str, tuple[Path, str]]


class Claims:
    """Additions to an outline, checked one by one and then made all at once or not at all."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._new: Outline = {}
        self._sources: dict[str, str] = {}

    def claim(self, path: Path, kind: str, source: str) -> str:
        """Claim `path` and the branches above it, and return its name. Errors quote `source`."""
        name = path[0] if len(path) == 1 and type(path[0]) is str else name_of(path)
        known = self._new.get(name) or self._outline.get(name)
        if known is None:
            if len(path) > 1:
                self.claim(path[:-1], BRANCH, source)
        elif known[0] != path:
            raise ValueError(
                f"Two paths have the name {name!r}: {list(known[0])} {self._source_of(name)} "
                f"and {list(path)} {source}. Give one of them another key."
            )
        elif kind in (known[1], NOTHING):
            return name
        elif known[1] != NOTHING:
            raise ValueError(
                f"{name!r} is {_WORDS[known[1]]} {self._source_of(name)} but {_WORDS[kind]} "
                f"{source}. Give one of them another key."
            )
        self._new[name] = path, kind
        self._sources[name] = source
        return name

    def _source_of(self, name: str) -> str:
        return self._sources.get(name, "in earlier values")

    def commit(self) -> None:
        self._outline.update(self._new)
