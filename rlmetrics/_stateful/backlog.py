"""The calls that wait to be folded, and the bounds on them."""

import copy
from collections.abc import Iterable, Mapping

from rlmetrics._base.arrays import Shape
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.ledger import Ledger
from rlmetrics._reduction.names import Key
from rlmetrics._reduction.remote import RemoteCall
from rlmetrics._reduction.rules import Rules
from rlmetrics._stateful.holding import size_of

_BYTES = 1 << 20
_BYTES_PER_KEY = 2048
_BYTES_PER_KEPT_VALUE = 8

# While a call waits for a device, a fold would make the host wait too, so it comes much later.
_MOST_REMOTE_CALLS = 1024
_MOST_REMOTE_BYTES = 64 << 20


def limit_for(rules: Rules, ledger: Ledger) -> int:
    """How many bytes of calls to collect before they are folded into `ledger`.

    A fold visits every key and copies every window, so it must take in about as much as those hold.
    """
    kept = 0
    for key, partial in ledger.partials.items():
        kept += rules.view(key).reducer._kept_count(partial)
    return max(_BYTES, _BYTES_PER_KEY * len(ledger.partials), _BYTES_PER_KEPT_VALUE * kept)


class Backlog:
    """Checked calls with arrays of their own, oldest first. A fold replaces it with a new one."""

    def __init__(
        self,
        limit: int = 0,
        calls: Iterable[Call | RemoteCall] = (),
        row_shapes: Mapping[Key, Shape] = {},
    ) -> None:
        self.limit = max(limit, _BYTES)
        self.row_shapes = row_shapes  # For each key that has rows among the calls.
        self.calls: list[Call | RemoteCall] = []
        self.remote_calls = 0
        self._size = 0
        for call in calls:
            self.append(call, size_of(call))

    def append(self, call: Call | RemoteCall, size: int) -> None:
        # The call comes last. If Ctrl-C keeps it out, counts that are too high do no harm.
        self._size += size
        if type(call) is RemoteCall:
            self.remote_calls += 1
        self.calls.append(call)

    def with_row_shapes(self, shapes: Mapping[Key, Shape]) -> "Backlog":
        """A copy that also has these shapes."""
        twin = copy.copy(self)
        twin.calls = self.calls.copy()
        twin.row_shapes = {**self.row_shapes, **shapes}
        return twin

    def is_full(self) -> bool:
        if self.remote_calls:
            return self.remote_calls >= _MOST_REMOTE_CALLS or self._size >= _MOST_REMOTE_BYTES
        return self._size >= self.limit
