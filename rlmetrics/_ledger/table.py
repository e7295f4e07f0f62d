"""A partial for each key, and the one merge behind ranks, drains and saved states."""

import copy
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rlmetrics._base.arrays import as_python
from rlmetrics._base.checks import in_context
from rlmetrics._ledger.outline import NOTHING, TEXT, Claims, Outline
from rlmetrics._ledger.partial import Partial, columns, freeze
from rlmetrics._ledger.rules import Rules
from rlmetrics.reducers.base import THIS_WORKER, Form, Reducer, merge_all
from rlmetrics.reducers.recent import Last
from rlmetrics.trees import Path, nest

LAST_TEXT = Last()

_MOST_SPANS = 1024


class Cell:
    """One key of a table. Strings, and keys that have only had None, go by no rule."""

    __slots__ = ("kind", "name", "partial", "path", "reducer")

    def __init__(self, path: Path, name: str, kind: str, rules: Rules) -> None:
        self.path, self.name, self.kind = path, name, kind
        self.reducer: Reducer = LAST_TEXT if kind in (TEXT, NOTHING) else rules.reducer_for(name)
        self.partial = self.reducer.empty()


class Table:
    """Keys in order of first appearance, each with its partial."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.outline: Outline = {}
        self.cells: dict[Path, Cell] = {}
        self.nans: dict[str, int] = {}
        self._standing: dict[Path, Cell] = {}
        # For each worker that was merged in, how long its intervals lasted together.
        self._spans: dict[int, float] = {}

    @property
    def seconds(self) -> float:
        return max(self._spans.values(), default=0.0)

    def follow(self, standing: "Table") -> None:
        """From now on, refuse keys and rows that would clash with those of `standing`."""
        self.outline = {**standing.outline, **self.outline}
        self._standing = standing.cells

    def check_rows(self, cell: Cell, partial: Any) -> None:
        """Raise now what merging with the standing value would raise in the next reduction."""
        if cell.reducer._form is not Form.VALUES and cell.path in self._standing:
            cell.reducer.merge(self._standing[cell.path].partial, partial)

    def cell_for(self, path: Path, name: str, kind: str) -> Cell:
        """The cell for values of `kind` at `path`. If it is new, the caller must store it."""
        cell = self.cells.get(path)
        if cell is None or (cell.kind == NOTHING and kind != NOTHING):
            return Cell(path, name, kind, self.rules)
        return cell

    def commit(self, claims: Claims, updates: Iterable[tuple[Cell, Any]]) -> None:
        """Make a change that has been worked out in full. This cannot fail."""
        claims.commit()
        for cell, partial in updates:
            cell.partial = partial
            self.cells[cell.path] = cell

    def count_nans(self, name: str, count: int) -> None:
        if count:
            self.nans[name] = self.nans.get(name, 0) + count

    def absorb(self, sources: Sequence[tuple[str, Partial]]) -> None:
        """Merge partials in, all or none. Each comes with the words that errors use for it."""
        claims = Claims(self.outline)
        found: dict[Path, tuple[Cell, list[Any]]] = {}
        # Workers mostly send the same keys, and a run of those is checked once.
        for _, run in itertools.groupby(sources, lambda source: source[1].header):
            wheres, tables = zip(*run)
            for path, kind, column in columns(tables):
                name = claims.claim(path, kind, wheres[0])
                if path not in found or found[path][0].kind == NOTHING:
                    cell = self.cell_for(path, name, kind)
                    found[path] = cell, [cell.partial] if path in self.cells else []
                if kind != NOTHING:
                    found[path][1].extend(column)
        updates = []
        for cell, column in found.values():
            try:
                merged = merge_all(cell.reducer, column) if column else cell.partial
                self.check_rows(cell, merged)
            except Exception as error:
                raise in_context(f"{cell.name!r} {_culprit(cell, sources)}", error) from error
            updates.append((cell, merged))
        self.commit(claims, updates)
        for _, table in sources:
            self._spans[table.worker] = self._spans.get(table.worker, 0.0) + table.seconds
            for name, count in table.nans.items():
                self.count_nans(name, count)
        if len(self._spans) > 2 * _MOST_SPANS:  # A pool may bring a new worker with every task.
            longest = heapq.nlargest(_MOST_SPANS, self._spans, key=self._spans.__getitem__)
            self._spans = {worker: self._spans[worker] for worker in longest}

    def absorb_what_fits(self, where: str, source: "Table") -> list[Exception]:
        """Merge `source` in key by key, and return the errors of the keys that did not fit."""
        refusals: list[Exception] = []
        for cell in source.cells.values():
            entry = cell.path, cell.kind, cell.reducer, cell.partial
            one = freeze([entry], self.rules.labels, {cell.name: source.nans.get(cell.name, 0)})
            try:
                self.absorb([(where, one)])
            except Exception as error:
                refusals.append(error)
        return refusals

    def export(self, seconds: float = 0.0, worker: int = THIS_WORKER) -> Partial:
        """Freeze the table. Given a `worker`, the values that it added itself take its identity."""
        entries = [
            (c.path, c.kind, c.reducer, c.reducer._signed(c.partial, worker))
            for c in self.cells.values()
        ]
        seconds = max(seconds + self._spans.get(worker, 0.0), self.seconds)
        return freeze(entries, self.rules.labels, dict(self.nans), worker, seconds)

    def results(self, first: Iterable[Path]) -> dict[Any, Any]:
        """The nested results, starting with the keys in `first`."""
        paths, seconds = {**dict.fromkeys(first), **self.cells}, self.seconds
        return nest([(path, _result(self.cells[path], seconds)) for path in paths])

    def standing(self) -> "Table":
        """The keys that outlive the interval, with what they carry into the next."""
        table = Table(self.rules)
        claims, updates = Claims(table.outline), []
        for cell in self.cells.values():
            if cell.reducer._standing:
                claims.claim(cell.path, cell.kind, "")
                carried = cell.reducer._carried(cell.partial)
                updates.append((table.cell_for(cell.path, cell.name, cell.kind), carried))
        table.commit(claims, updates)
        return table


def _result(cell: Cell, seconds: float) -> Any:
    if cell.kind == NOTHING:
        return None
    try:
        return _fresh(cell.reducer._result_after(cell.partial, seconds))
    except Exception as error:
        raise in_context(repr(cell.name), error) from error


def _fresh(result: Any) -> Any:
    """A user's reducer may return numpy scalars, or parts of a partial that is still in use."""
    if type(result) in (float, int):
        return result
    if isinstance(result, dict):
        return {key: _fresh(value) for key, value in result.items()}
    return copy.deepcopy(as_python(result))


def _culprit(cell: Cell, sources: Sequence[tuple[str, Partial]]) -> str:
    """Merge again, one source at a time, to find the one that does not fit."""
    merged = cell.partial
    for where, table in sources:
        for path, kind, (partial,) in columns([table]):
            if path == cell.path and kind != NOTHING:
                try:
                    merged = cell.reducer.merge(merged, partial)
                except Exception:
                    return where
    return "in a merge"
