"""Pool the ledgers of all ranks. Ranks with the same input get the same results, or errors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlmetrics._ledger.keys import Address, ClashError, Key, Outline, keys_at
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.partial import Partial, check_same_rules, freeze, thaw
from rlmetrics._ledger.rules import Rules
from rlmetrics._stateful.envelope import check_same_history
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, LocalComm


class History(NamedTuple):
    """What the ranks compare, to know that they have been through the same."""

    rounds: int = 0  # Reductions so far.
    loaded: str | None = None  # The digest of a state that was loaded since the last.
    in_doubt: bool = False  # A reduce has failed here since, and may have ended on other ranks.


class Offer(NamedTuple):
    """What one rank brings to a reduction."""

    ledger: Ledger
    standing: Ledger
    worker: int
    seconds: float
    history: History


class Outcome(NamedTuple):
    results: dict[Any, Any]
    total: Ledger  # The interval of all ranks.
    standing: Ledger
    rounds: int
    notes: list[Any]


class Pool:
    """Remembers the keys of the last interval and that they do not clash, since most repeat."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._fitting: set[str] = set()
        self._keys: dict[Address, dict[str, Key]] = {}

    def settle(self, comm: Communicator, call: str, own: Offer, note: Callable[[], Any]) -> Outcome:
        """Reduce every rank's offer, and gather its `note()` in the same allgather."""
        ledger, standing, worker, seconds, history = own
        if type(comm) is LocalComm:  # A lone process has nothing to pack.
            ledger.raise_faults([ledger.faults])
            self._check_fit(standing, ledger, [("on rank 0", ledger.keys)])
            results, standing = standing.settle(ledger, ledger.seconds(seconds, worker))
            return Outcome(results, ledger, standing, history.rounds, [note()])

        def prepare() -> tuple[Any, ...]:
            partial = freeze(ledger, self._rules.labels, worker, seconds)
            return partial, (*history, bool(standing.keys)), ledger.faults, note()

        partials, histories, faults, notes = zip(*exchange(comm, call, prepare))
        ledger.raise_faults(faults)
        rounds, total = _common_rounds(histories), self.gather(standing, partials)
        results, standing = standing.settle(total, total.seconds())
        return Outcome(results, total, standing, rounds, list(notes))

    def gather(self, standing: Ledger, ranks: Sequence[Partial]) -> Ledger:
        """Return one ledger for the interval, which fits `standing`."""
        sources = [(f"on rank {rank}", partial) for rank, partial in enumerate(ranks)]
        sent = (address for partial in ranks for address in partial._header.addresses)
        shared = itertools.chain((key.address for key in standing.keys.values()), sent)
        check_same_rules(("on rank 0", ranks[0]._header.labels), sources, shared)
        seen, used = [], {}

        def keys_of(address: Address, where: str) -> dict[str, Key]:
            keys = used[address] = self._keys.get(address) or keys_at(self._rules, address)
            seen.append((where, keys))
            return keys

        total, self._keys = thaw(sources, keys_of), used
        self._check_fit(standing, total, seen)
        return total

    def _check_fit(self, standing: Ledger, total: Ledger, seen: list[tuple[str, Any]]) -> None:
        if self._fitting.issuperset(total.keys) and self._fitting.issuperset(standing.keys):
            return
        outline = Outline()
        try:
            for where, keys in [("in earlier intervals", standing.keys), *seen]:
                for key in keys.values():
                    outline.claim_key(key, where)
        except ClashError as error:
            raise ValueError(*error.args) from None
        self._fitting = {*standing.keys, *total.keys}


def _common_rounds(histories: Sequence[tuple[int, str | None, bool, bool]]) -> int:
    """Return the rounds so far, unless the ranks have not been through the same."""
    latest = max(rounds for rounds, *_ in histories)
    for rank, (rounds, _, in_doubt, _) in enumerate(histories):
        if in_doubt and rounds < latest:
            raise ValueError(
                f"A reduce failed or was interrupted on rank {rank} but ended on another, so its "
                "values would count twice. Load a state on every rank, or reset every rank."
            )
    # While no key stands, a rank may reset alone.
    tokens = [(loaded, rounds if stands else None) for rounds, loaded, _, stands in histories]
    check_same_history("Metrics", tokens)
    return latest
