"""The state of one `Metrics`, and the functions that give the next one.

`Metrics` replaces its state by one assignment, so a call that fails or is interrupted is whole or
undone. No function here changes the state that it is given, but for three parts that only grow:
the backlog, the claimed names, and the reader's memory of them.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rlmetrics._engine.rules import NUMBER, Key, Names
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.folding import fold
from rlmetrics._reduction.ledger import Ledger, check_rows, merge
from rlmetrics._reduction.reading import Reader
from rlmetrics._reduction.remote import RemoteCall, fetch_now
from rlmetrics._reduction.rules import Rules
from rlmetrics._stateful.backlog import Backlog, FoldedCall, ledger_of, limit_for
from rlmetrics._stateful.history import History
from rlmetrics._stateful.holding import bytes_of, held
from rlmetrics._stateful.row_shapes import new_row_shapes
from rlmetrics.comm.protocol import Communicator

# Names that have gone stay claimed, until there are more than these allow.
_NAMES_PER_KEY = 4
_SPARE_NAMES = 4096


class Interval(NamedTuple):
    """The values since the last reduce."""

    ledger: Ledger
    since: float  # When it began, by the clock.


class State(NamedTuple):
    """All that one `Metrics` holds. It is "folded" if its backlog is empty."""

    rules: Rules
    comm: Communicator
    carried: Ledger  # What earlier intervals have carried over.
    interval: Interval
    backlog: Backlog  # The interval's newest calls, which are not in its ledger yet.
    names: Names  # Of all keys in the three above, and perhaps of some that have gone.
    reader: Reader  # Every leaf that it knows has its name claimed.
    history: History
    skipped_nans: Mapping[str, int]  # In the last reduce.
    sent: Interval | None = None  # The interval before this one, while a reduce is sending it.
    has_inherited: bool = False  # It is a copy, and its interval has values of the original's.


def new_state(
    rules: Rules,
    comm: Communicator,
    carried: Ledger,
    interval: Interval,
    history: History,
    skipped_nans: Mapping[str, int],
) -> State:
    names = _names_in([carried, interval.ledger])
    reader = Reader(rules, comm)
    return State(rules, comm, carried, interval, Backlog(), names, reader, history, skipped_nans)


def _names_in(ledgers: Iterable[Ledger]) -> Names:
    names = Names()
    for ledger in ledgers:
        for key in ledger.partials:
            # A key that was added during a reduce may clash with one that the reduce carried over.
            # That is not raised here, but by the next reduce, on all ranks.
            names.try_claim([key], "in earlier values")
    return names


def with_fresh_names(state: State) -> State:
    """The state with only the names claimed that are in use."""
    state = folded(state)
    names = _names_in([state.carried, state.interval.ledger])
    return state._replace(names=names, reader=Reader(state.rules, state.comm))


def added(state: State, call: Call | RemoteCall) -> State:
    """The state with a call that has more than plain numbers. Its names are claimed already.

    Mostly that is the same state, with the call appended to its backlog. That comes last, so that
    an error before it leaves the call out.
    """
    if _has_users_reducer(call):  # It must raise in the call that is to blame.
        return merged(state, fold(fetch_now(call, state.rules)))
    backlog = state.backlog
    ledgers = [state.carried, state.interval.ledger]
    if shapes := new_row_shapes(state.rules, call, backlog.row_shapes, ledgers):
        state = state._replace(backlog=backlog.with_row_shapes(shapes))
    if isinstance(call, Call) and bytes_of(call) >= backlog.limit:
        state.backlog.append(FoldedCall.of(state.rules, call))
    else:
        state.backlog.append(held(call))
    return state


def _has_users_reducer(call: Call | RemoteCall) -> bool:
    return not all(call.leaves[at].rule.is_built_in for at in call.special)


def merged(state: State, ledger: Ledger) -> State:
    """The state with `ledger` after all its own values. Its names are claimed already."""
    check_rows(state.rules, state.carried, ledger)
    return _with_ledger(folded(state), ledger)


def folded(state: State) -> State:
    """The state with an empty backlog."""
    if not state.backlog.calls:
        return state
    return _with_ledger(state, ledger_of(state.rules, state.backlog.calls))


def with_room(state: State) -> State:
    """The state with a backlog that is less full."""
    backlog = state.backlog
    if not backlog.remote_calls:
        return folded(state)
    # The older half has most likely been computed by now.
    half = max(len(backlog.calls) // 2, 1)
    state = _with_ledger(state, ledger_of(state.rules, backlog.calls[:half]))
    rest = Backlog(state.backlog.limit, backlog.calls[half:], backlog.row_shapes)
    return state._replace(backlog=rest)


def _with_ledger(state: State, later: Ledger) -> State:
    """The state with `later` merged into its interval, and with a new, empty backlog."""
    ledger = merge(state.rules, [state.interval.ledger, later])
    interval = Interval(ledger, state.interval.since)
    return state._replace(interval=interval, backlog=Backlog(limit_for(state.rules, ledger)))


def without_faults(state: State) -> State:
    """The state once the faults of the interval that is being sent or drained have been raised."""
    if state.sent is not None:
        return state._replace(sent=_without_faults(state.sent))
    return state._replace(interval=_without_faults(state.interval))


def _without_faults(interval: Interval) -> Interval:
    return Interval(interval.ledger._replace(faults={}), interval.since)


def copied(state: State) -> State:
    """The state as a copy has it: a pickle, a deep copy or a forked child."""
    has_values = state.interval.ledger.partials or state.backlog.calls or state.sent
    return state._replace(has_inherited=bool(has_values))


def drained(state: State, now: float) -> State:
    """A folded state once `drain` has taken its interval."""
    keys_in_use = len(state.interval.ledger.partials)
    history = state.history._replace(in_doubt=False)
    state = state._replace(interval=Interval(Ledger(), now), history=history, has_inherited=False)
    return with_fresh_names(state) if _has_too_many_names(state, keys_in_use) else state


def reduce_begun(state: State, now: float) -> State:
    """A folded state with its interval as `sent`, and a new one for what other threads add."""
    history = state.history._replace(in_doubt=True)
    return state._replace(interval=Interval(Ledger(), now), sent=state.interval, history=history)


def reduce_ended(state: State, total: Ledger, carried: Ledger, rounds: int) -> State:
    """The state once the ranks have pooled their intervals into `total`."""
    has_new_keys = carried.partials.keys() != state.carried.partials.keys()
    state = state._replace(
        carried=carried,
        history=History(rounds + 1),
        skipped_nans=total.nans,
        sent=None,
        has_inherited=False,
    )
    if has_new_keys or _has_too_many_names(state, len(total.partials)):
        return with_fresh_names(state)
    return state


def _has_too_many_names(state: State, keys_in_use: int) -> bool:
    keys = keys_in_use + len(state.carried.partials)
    return len(state.names) > _NAMES_PER_KEY * keys + _SPARE_NAMES


def reduce_undone(state: State, sent: Interval) -> tuple[State, list[Exception]]:
    """The state with `sent` back in front of its interval, and the errors of what was dropped."""
    state = folded(state)
    names = _names_in([state.carried, sent.ledger])
    newer, refusals = _what_fits(state, names, sent.ledger)
    ledger = merge(state.rules, [sent.ledger, newer])
    state = state._replace(interval=Interval(ledger, sent.since), sent=None)
    return with_fresh_names(state), refusals


def _what_fits(state: State, names: Names, earlier: Ledger) -> tuple[Ledger, list[Exception]]:
    """The interval's ledger without the leaves that cannot follow `earlier`, and their errors."""
    ledger = state.interval.ledger
    partials = dict(ledger.partials)
    nans = dict(ledger.nans)
    refusals = []
    for _, group in itertools.groupby(ledger.partials, lambda key: (key.path, key.kind)):
        keys = list(group)
        try:
            names.claim(keys, "during a failed reduce")
            check_rows(state.rules, state.carried, _only(keys, ledger))
            merge(state.rules, [_only(keys, earlier), _only(keys, ledger)])
        except Exception as error:
            refusals.append(error)
            for key in keys:
                del partials[key]
                if key.kind == NUMBER:
                    nans.pop(key.name, None)
    return ledger._replace(partials=partials, nans=nans), refusals


def _only(keys: Iterable[Key], ledger: Ledger) -> Ledger:
    return Ledger({key: ledger.partials[key] for key in keys if key in ledger.partials})
