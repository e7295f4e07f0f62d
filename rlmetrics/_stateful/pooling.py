"""The one allgather of `reduce` and `peek`, and what every rank makes of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlmetrics._reduction.ledger import MOST_FAULTS, Ledger
from rlmetrics._reduction.partial import Partial, pack, pool
from rlmetrics._reduction.results import settle
from rlmetrics._stateful.history import History, common_rounds
from rlmetrics._stateful.worker import State
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator


class Message(NamedTuple):
    """What one rank sends."""

    partial: Partial
    history: History
    carries_keys: bool  # Whether any key is carried over from earlier intervals.
    faults: Mapping[str, str]
    note: Any  # For the Logger.


class Outcome(NamedTuple):
    results: dict[Any, Any]
    total: Ledger  # The interval of all ranks.
    carried: Ledger  # What the next interval starts from.
    rounds: int  # How many reduces had ended before this one.


def partial_of(state: State, worker: int, now: float) -> Partial:
    """The interval of a folded state, for another worker."""
    return pack(state.rules, state.interval.ledger, worker, float(now - state.interval.since))


def gather(
    comm: Communicator, name: str, state: State, worker: int, now: float, note: Callable[[], Any]
) -> list[Message]:
    """Exchange the intervals of all ranks' folded states, each with its rank's `note()`."""

    def prepare() -> Message:
        partial = partial_of(state, worker, now)
        carries_keys = bool(state.carried.partials)
        return Message(partial, state.history, carries_keys, state.interval.ledger.faults, note())

    return exchange(comm, name, prepare)


def outcome_of(state: State, messages: Sequence[Message]) -> Outcome:
    """Ranks that have the same messages get the same outcome, or the same error."""
    histories = [message.history for message in messages]
    rounds = common_rounds(histories, [message.carries_keys for message in messages])
    total = pool(state.rules, state.carried, [message.partial for message in messages])
    results, carried = settle(state.rules, state.carried, total)
    return Outcome(results, total, carried, rounds)


def dropped_calls_error(faults_of_ranks: Sequence[Mapping[str, str]]) -> ValueError:
    sentences = []
    for rank, faults in enumerate(faults_of_ranks):
        subject = f"A call on rank {rank}" if len(faults_of_ranks) > 1 else "A call"
        sentences += [f"{subject} with {names} was dropped: {why}" for names, why in faults.items()]
    shown = " ".join(sentences[:MOST_FAULTS])
    return ValueError(f"{shown} All other values stay for the next call.")
