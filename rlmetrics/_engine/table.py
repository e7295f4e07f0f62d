"""A partial for each key, and the one merge behind ranks, drains and saved states."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rlmetrics._checks import in_context
from rlmetrics._engine.outline import NOTHING, TEXT, Claims, Outline
from rlmetrics.arrays import as_python
from rlmetrics.reducers.base import Reducer, merge_all
from rlmetrics.reducers.recent import Last
from rlmetrics.rules import Labels, Rules, label_for
from rlmetrics.trees import Path, name_of, nest

LAST_TEXT = Last()


class Partial(NamedTuple):
    """What `Metrics.drain` returns and `Metrics.merge` takes. Its fields are not public."""

    paths: tuple[Path, ...]
    kinds: str
    partials: tuple[Any, ...]
    nans: dict[str, int]
    seconds: float
    labels: Labels


class Cell:
    """One key of a table. It has no reducer while it has only had None."""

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
        self.seconds = 0.0  # The longest interval among the partials that were merged in.

    def avoid(self, taken: Outline) -> None:
        """From now on, refuse keys that clash with the outline `taken`."""
        self.outline = {**taken, **self.outline}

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
        columns: dict[Path, tuple[Cell, list[Any]]] = {}
        # Workers mostly send the same keys. A run of those is checked once, and transposed.
        for (paths, kinds), run in itertools.groupby(sources, lambda source: source[1][:2]):
            wheres, tables = zip(*run)
            for path, kind, column in zip(paths, kinds, zip(*[t.partials for t in tables])):
                name = claims.claim(path, kind, wheres[0])
                if path not in columns or columns[path][0].kind == NOTHING:
                    cell = self.cell_for(path, name, kind)
                    columns[path] = cell, [cell.partial] if self.cells.get(path) is cell else []
                if kind != NOTHING:
                    columns[path][1].extend(column)
        self.commit(claims, [(c, _merged(c, column, sources)) for c, column in columns.values()])
        for _, table in sources:
            self.seconds = max(self.seconds, table.seconds)
            for name, count in table.nans.items():
                self.count_nans(name, count)

    def absorb_what_fits(self, where: str, source: Partial) -> list[Exception]:
        """Merge `source` in key by key, and return the errors of the keys that did not fit."""
        refusals: list[Exception] = []
        for path, kind, partial in zip(source.paths, source.kinds, source.partials):
            nans = {name_of(path): source.nans.get(name_of(path), 0)}
            one = source._replace(paths=(path,), kinds=kind, partials=(partial,), nans=nans)
            try:
                self.absorb([(where, one)])
            except (TypeError, ValueError) as error:
                refusals.append(error)
        return refusals

    def export(self, seconds: float = 0.0, worker: int | None = None) -> Partial:
        """Freeze the table. Given a `worker`, the values that it added itself take its identity."""
        cells, seconds = self.cells.values(), max(seconds, self.seconds)
        if worker is None:
            partials = [cell.partial for cell in cells]
        else:
            partials = [cell.reducer._stamped(cell.partial, worker, seconds) for cell in cells]
        kinds = "".join([cell.kind for cell in cells])
        labels = self.rules.labels
        return Partial(tuple(self.cells), kinds, tuple(partials), dict(self.nans), seconds, labels)

    def results(self, first: Iterable[Path]) -> dict[Any, Any]:
        """The nested results, starting with the keys in `first`."""
        cells = {**dict.fromkeys(first), **self.cells}
        return nest((path, self._result(self.cells[path])) for path in cells)

    def _result(self, cell: Cell) -> Any:
        if cell.kind == NOTHING:
            return None
        reducer = cell.reducer
        try:
            result = reducer.result(reducer._stamped(cell.partial, 0, self.seconds))
        except (TypeError, ValueError) as error:
            raise in_context(repr(cell.name), error) from error
        return result if type(result) is float or reducer._built_in else _fresh(result)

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


def _fresh(result: Any) -> Any:
    if isinstance(result, dict):
        return {key: _fresh(value) for key, value in result.items()}
    return copy.deepcopy(as_python(result))


def _merged(cell: Cell, column: list[Any], sources: Sequence[tuple[str, Partial]]) -> Any:
    try:
        return merge_all(cell.reducer, column) if column else cell.partial
    except (TypeError, ValueError) as error:
        raise in_context(f"{cell.name!r} {_culprit(cell, sources)}", error) from error


def _culprit(cell: Cell, sources: Sequence[tuple[str, Partial]]) -> str:
    """Merge again, one source at a time, to find the one that does not fit."""
    merged = cell.partial
    for where, table in sources:
        for path, kind, partial in zip(table.paths, table.kinds, table.partials):
            if path == cell.path and kind != NOTHING:
                try:
                    merged = cell.reducer.merge(merged, partial)
                except (TypeError, ValueError):
                    return where
    return "in a merge"


def check_same_reducers(sides: Sequence[tuple[str, Labels]], keys: Iterable[Partial]) -> None:
    """Raise unless the rules of all `sides` agree on the reducer of each number among `keys`."""
    first_where, first = sides[0]
    others = {labels: where for where, labels in reversed(sides) if labels != first}
    if not others:
        return
    numbers = (
        path
        for table in keys
        for path, kind in zip(table.paths, table.kinds)
        if kind not in (NOTHING, TEXT)
    )
    for name in map(name_of, dict.fromkeys(numbers)):
        for labels, where in reversed(others.items()):
            if label_for(labels, name) != label_for(first, name):
                raise ValueError(
                    f"{name!r} is reduced by {label_for(first, name)} {first_where} but by "
                    f"{label_for(labels, name)} {where}. Build both with the same rules."
                )
