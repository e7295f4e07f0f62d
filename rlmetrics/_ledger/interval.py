"""The values that one worker takes in between two reductions."""

from collections.abc import Sequence
from typing import Any

from rlmetrics._base.arrays import as_array, snapshot
from rlmetrics._base.checks import in_context
from rlmetrics._ledger.fold import fold
from rlmetrics._ledger.leaf import Weight, check_step, check_weight, summarise
from rlmetrics._ledger.outline import NOTHING, NUMBER, TEXT, Claims
from rlmetrics._ledger.readers import few_numbers
from rlmetrics._ledger.rules import Rules
from rlmetrics._ledger.table import LAST_TEXT, Cell, Table
from rlmetrics._ledger.tape import Rest, Tape, can_tape
from rlmetrics.reducers.base import NO_STEP
from rlmetrics.trees import Path, collect, leaves

Update = tuple[Cell, Any]


class Interval:
    """A table with a tape in front of it. A call that fails changes nothing. Not thread-safe."""

    def __init__(self, rules: Rules) -> None:
        self._table = Table(rules)
        self._tape = Tape()

    def add(self, tree: Any, weight: Any, step: Any) -> None:
        if weight is not None:
            weight = check_weight(weight)
        step = NO_STEP if step is None else check_step(step)
        tape = self._tape
        start = len(tape.values)
        late: Sequence[Update] = ()
        try:
            if type(tree) is dict and (weight is None or type(weight) is float):
                rest: Rest = []
                tape.scan(tree, tape.root, rest)
                if rest:
                    late = self._add_leaves(_leaves_of(rest), weight, step)
            else:
                late = self._add_leaves(leaves(tree), weight, step)
            if weight is not None or step != NO_STEP or tape.arrays:
                tape.end_call(start, weight, step)
        except BaseException:
            tape.undo_call(start)
            raise
        if late or len(tape.values) >= tape.limit:
            fold(tape, self._table)
            for cell, partial in late:
                cell.partial = cell.reducer.merge(cell.partial, partial)

    def _add_leaves(self, found: list[tuple[Path, Any]], weight: Weight, step: int) -> list[Update]:
        """Check and summarise all leaves, and only then record them.

        Returns the partials that must wait until the earlier numbers on the tape are folded.
        """
        table, tape = self._table, self._tape
        claims = Claims(table.outline)
        tapeable = weight is None or type(weight) is float
        updates, taped, late, nans = [], [], [], []
        for path, leaf in found:
            kind = NOTHING if leaf is None else TEXT if isinstance(leaf, str) else NUMBER
            if kind == TEXT and tapeable and weight == 0:
                kind = NOTHING
            name = claims.claim(path, kind, "in this call")
            cell = table.cell_for(path, name, kind)
            merged = cell.partial
            if kind == TEXT:
                text = LAST_TEXT._partial_at([snapshot(name, leaf)], None, step)
                merged = LAST_TEXT.merge(merged, text)
            elif kind == NUMBER:
                if tapeable and can_tape(cell.reducer) and (numbers := few_numbers(leaf)):
                    taped.append((cell, numbers))
                else:
                    array = as_array(repr(name), leaf)
                    partial, skipped = summarise(name, cell.reducer, array, weight, step)
                    nans.append((name, skipped))
                    if cell.reducer._ordered and tape.values and cell in tape.slot_of:
                        late.append((cell, partial))
                    else:
                        merged = _merged(table, cell, partial)
            updates.append((cell, merged))
        table.commit(claims, updates)
        for name, skipped in nans:
            table.count_nans(name, skipped)
        for cell, numbers in taped:
            tape.append(cell, numbers)
        return late

    def table(self) -> Table:
        """The table, with everything so far in it."""
        fold(self._tape, self._table)
        return self._table


def _leaves_of(rest: Rest) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    for parent, key, value in rest:
        collect(parent, ((key, value),), found)
    return found


def _merged(table: Table, cell: Cell, partial: Any) -> Any:
    try:
        table.check_rows(cell, partial)
        return cell.reducer.merge(cell.partial, partial)
    except Exception as error:
        raise in_context(repr(cell.name), error) from error
