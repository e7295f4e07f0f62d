"""The calls that wait to be folded, and the bounds on them."""

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rlmetrics._base.arrays import Shape
from rlmetrics._engine.rules import Key
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.folding import fold
from rlmetrics._reduction.ledger import Ledger, merge
from rlmetrics._reduction.remote import RemoteCall, fetch_or_drop
from rlmetrics._reduction.rules import Rules
from rlmetrics._stateful.fast_tables import Table, Tables
from rlmetrics._stateful.holding import bytes_of, bytes_of_numbers

# A backlog is full at `_BYTES`, or later if its ledger is large: see `limit_for`.
_BYTES = 1 << 20
_BYTES_PER_KEY = 2048
_BYTES_PER_KEPT_VALUE = 8

# While a call waits for a device, a fold would make the host wait too, so it comes much later.
_MOST_REMOTE_CALLS = 1024
_MOST_REMOTE_BYTES = 64 << 20


class FoldedCall(NamedTuple):
    """A call that was too large to copy. Its ledger waits instead, to keep the order of calls."""

    ledger: Ledger
    size: int  # About how many bytes that takes.

    @classmethod
    def of(cls, rules: Rules, call: Call) -> "FoldedCall":
        ledger = fold([call])
        return cls(ledger, _bytes_of_ledger(rules, ledger))


Waiting = Call | RemoteCall | FoldedCall | Table  # A table stands for many calls.


def limit_for(rules: Rules, ledger: Ledger) -> int:
    """How many bytes of calls to collect before they are folded into `ledger`.

    A fold visits every key and copies every window, so it must take in about as much as those hold.
    """
    return max(_BYTES, _bytes_of_ledger(rules, ledger))


def _bytes_of_ledger(rules: Rules, ledger: Ledger) -> int:
    kept = 0
    for key, partial in ledger.partials.items():
        kept += rules.view(key).reducer._kept_count(partial)
    return max(_BYTES_PER_KEY * len(ledger.partials), _BYTES_PER_KEPT_VALUE * kept)


def ledger_of(rules: Rules, waiting: Sequence[Waiting]) -> Ledger:
    """Read and fold calls that have waited. Those that turn out to be bad become its faults."""
    ledgers = []
    for sort, run in itertools.groupby(waiting, _sort_of):
        items: list[Any] = list(run)
        if sort is Table:
            ledgers += [table.fold() for table in items]
        elif sort is FoldedCall:
            ledgers += [call.ledger for call in items]
        else:
            calls, faults = fetch_or_drop(items, rules)
            ledgers.append(fold(calls)._replace(faults=faults))
    return merge(rules, ledgers)


def _sort_of(item: Waiting) -> type:
    """Its class, but remote calls are read and folded together with their neighbours."""
    return Call if type(item) is RemoteCall else type(item)


class Backlog:
    """Checked calls with arrays of their own, oldest first. A fold replaces it with a new one."""

    def __init__(
        self,
        limit: int = 0,
        calls: Iterable[Waiting] = (),
        row_shapes: Mapping[Key, Shape] = {},
    ) -> None:
        self.limit = max(limit, _BYTES)  # In bytes, as `_size` is.
        self.row_shapes = row_shapes  # For each key that has rows among the calls.
        self.tables = Tables()
        self.remote_calls = 0
        self.calls: list[Waiting] = []
        self._size = 0
        for call in calls:
            self.append(call)

    def append(self, call: Waiting) -> None:
        # The call comes last. If Ctrl-C keeps it out, counts that are too high do no harm.
        if isinstance(call, Table):
            self._size += call.size()
        elif isinstance(call, FoldedCall):
            self._size += call.size
        else:
            self._size += bytes_of(call)
        if type(call) is RemoteCall:
            self.remote_calls += 1
        self.calls.append(call)

    def append_numbers(self, tree: Any, call: Call) -> None:
        """Append a call of plain numbers, which may start a table for more trees like its own."""
        table = self.tables.new_table(tree, call)
        self._size += bytes_of_numbers(len(call.values))
        if table is None:
            self.calls.append(call)
        else:
            # In this order, Ctrl-C cannot leave a table that takes rows outside the backlog.
            self.calls.append(table)
            self.tables.open(tree, table)

    def with_row_shapes(self, shapes: Mapping[Key, Shape]) -> "Backlog":
        """A copy that also has these shapes."""
        twin = copy.copy(self)
        twin.calls = self.calls.copy()
        twin.row_shapes = {**self.row_shapes, **shapes}
        return twin

    def is_full(self) -> bool:
        size = self._size + self.tables.size
        if self.remote_calls:
            return self.remote_calls >= _MOST_REMOTE_CALLS or size >= _MOST_REMOTE_BYTES
        return size >= self.limit
