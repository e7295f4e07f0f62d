"""The state of one `Metrics`, and the steps from one interval to the next.

`Metrics` replaces its state by one assignment, so a call that fails or is interrupted is whole or
undone. Only `take_in` and `check_faults` change what a given state stands for.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlmetrics._engine import states
from rlmetrics._engine.collector import Collector
from rlmetrics._engine.ledger import (
    MOST_FAULTS,
    MOST_MARKS,
    Ledger,
    Mark,
    Partial,
    check_same_rules,
    counted_already,
    merge,
    newest,
    pack,
    pool,
    renamed,
    unpack,
)
from rlmetrics._engine.rules import ClashError, Key, Rules
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator
from rlmetrics.reducers.base import FIRST_ACTOR, FIRST_RANK, MERGED_BACK, PAST, THIS_WORKER
from rlmetrics.reducers.standing import Lifetime


class History(NamedTuple):
    """What the ranks compare, to know that they have been through the same."""

    rounds: int = 0  # How many reduces and syncs have ended.
    loaded: str | None = None  # The digest of a state that was loaded since the last of them.
    in_doubt: bool = False  # One began here and did not end, but may have on other ranks.


class State(NamedTuple):
    """All that one `Metrics` holds."""

    collector: Collector  # This interval's values.
    since: float  # When it began, by the clock.
    carried: Ledger  # What earlier intervals have carried over.
    number: int  # Of this worker. No other has it, and it outlasts a load or a reset.
    identity: int  # What its marks start with. A load or a reset gives it a new one.
    marks: dict[Mark, bool]  # Those of the ledgers that it has merged, pooled or saved.
    history: History = History()
    skipped_nans: Mapping[str, int] = {}  # In the last reduce.
    synced: Mapping[Key, Any] = {}  # The partials that the last `sync` of this interval pooled.
    sent: State | None = None  # The state as it was, while its values are being sent.

    @property
    def rules(self) -> Rules:
        return self.collector.rules

    def mark(self) -> Mark:
        """Note that the values are being copied as they are now, and return the name for them."""
        mark = self.identity, self.collector.version()
        self.collector.ledger.marks.setdefault(mark, False)
        return mark

    def knows(self, mark: Mark) -> bool | None:
        """None unless it has had the values with this mark, and then whether by a copy."""
        owner, _ = mark
        if owner == self.identity:
            return False
        if any(mark in ledger.marks for ledger in self.collector.inherited):
            return True
        return self.marks.get(mark)

    def remember(self, marks: Mapping[Mark, bool]) -> None:
        """Past a bound, forget the older half. A copy that old would then count again."""
        self.marks.update(marks)
        if len(self.marks) > 8 * MOST_MARKS:
            for mark in self.marks.keys() - newest(self.marks, 4 * MOST_MARKS).keys():
                del self.marks[mark]


def new_number() -> int:
    return FIRST_ACTOR + int.from_bytes(os.urandom(7), "little")


def empty_state(rules: Rules, comm: Communicator, now: float) -> State:
    return State(Collector(rules, comm), now, Ledger(), new_number(), new_number(), marks={})


def forked(state: State) -> State:
    """The state in a forked child. What another thread was sending is left to the parent."""
    state.collector.become_copy(origin=state.mark())
    return state._replace(number=new_number(), identity=new_number(), sent=None)


def take_in(state: State, partials: Sequence[Partial]) -> None:
    """Merge other workers' partials into the interval: all of them, or none."""
    rules = state.rules
    named = {f"in partial {index}": partial for index, partial in enumerate(partials)}
    for where, partial in named.items():  # Each needs the same rules only for its own keys.
        check_same_rules(rules.labels, "here", {where: partial}, Ledger())
    state.collector.make_room()
    # What this worker has drained itself is no copy of anything that it still has.
    others = [partial for partial in partials if partial._sender != state.identity]
    ledgers = unpack(rules, named, counted_already(others, state.knows))
    ledger = merge(rules, list(ledgers.values()), list(ledgers))
    ledger = renamed(rules, ledger, [state.number], MERGED_BACK)
    try:
        state.collector.merge(ledger)
    except ClashError:  # Perhaps only with a key that has gone.
        state.collector.claim_names_anew()
        for where, each in ledgers.items():  # So that an error says which partial it is.
            state.collector.claim(each, where)
        state.collector.merge(ledger)
    state.remember(ledger.marks)


def drained(state: State, now: float) -> State:
    """The state once its interval has been taken out."""
    return state._replace(
        collector=state.collector.successor([Ledger()], reserved=[state.carried]),
        since=now,
        history=state.history._replace(in_doubt=False),
        synced={},
    )


def set_aside(state: State, now: float) -> State:
    """The state with its interval as `sent`, and a new one for what other threads add meanwhile."""
    reserved = [*state.collector.fold(), state.carried]
    collector = state.collector.successor([Ledger()], reserved)
    history = state.history._replace(in_doubt=True)
    return state._replace(collector=collector, since=now, history=history, sent=state)


def put_back(state: State, ledgers: Sequence[Ledger]) -> State:
    """The state with the interval that was sent going on, from `ledgers` and what came since."""
    assert state.sent is not None
    *inherited, own = ledgers
    own = merge(state.rules, [own, *state.collector.fold()])
    collector = state.collector.successor([*inherited, own], [state.carried])
    return state._replace(collector=collector, since=state.sent.since, sent=None)


class Message(NamedTuple):
    """What one rank sends."""

    partial: Partial
    history: History
    carries_keys: bool  # Whether any key is carried over from earlier intervals.
    note: Any  # For the Logger.


def gather(
    comm: Communicator, call: str, state: State, partial: Partial, note: Callable[[], Any]
) -> list[Message]:
    """Exchange the ranks' partials, each with its rank's `note()`. Collective: one allgather."""
    carries_keys = bool(state.carried.partials)
    return exchange(comm, call, lambda: Message(partial, state.history, carries_keys, note()))


def packed(state: State, worker: int, now: float) -> Partial:
    """The interval's values for another worker, as those of the one with this number."""
    return pack(
        state.rules, state.collector.fold(), worker, float(now - state.since), state.identity
    )


def check_faults(state: State, partials: Sequence[Partial]) -> None:
    """Raise for the calls that any rank had to drop, and forget them so as to raise once."""
    sentences = []
    for rank, partial in enumerate(partials):
        for ledger in partial._ledgers:
            for names, why in ledger.faults.items():
                where = f" on rank {rank}" if len(partials) > 1 else ""
                sentences.append(f"A call{where} with {names} was dropped: {why}")
    if sentences:
        for ledger in state.collector.fold():
            ledger.faults = {}
        shown = " ".join(sentences[:MOST_FAULTS])
        raise ValueError(f"{shown} All other values stay for the next call.")


class Pooled(NamedTuple):
    total: Ledger  # The interval of all ranks.
    history: History  # That of every rank, once this call has ended.
    notes: list[Any]


def pooled(state: State, messages: Sequence[Message]) -> Pooled:
    """Ranks that have the same messages get the same outcome, or the same error."""
    rounds = max([message.history.rounds for message in messages])
    accounts = []
    for rank, (_, history, carries_keys, _) in enumerate(messages):
        if history.in_doubt and history.rounds < rounds:
            raise ValueError(
                f"A reduce failed or was interrupted on rank {rank} but ended on another, so its "
                "values would count twice. Load a state on every rank, or reset every rank."
            )
        # While no key is carried over, a rank may reset alone.
        accounts.append((history.loaded, history.rounds if carries_keys else None))
    states.check_same_history("Metrics", accounts)
    total = pool(state.rules, state.carried, [message.partial for message in messages])
    return Pooled(total, History(rounds + 1), [message.note for message in messages])


def reduced(state: State, outcome: Pooled, carried: Ledger) -> State:
    """The state once the interval that was sent has ended."""
    collector = state.collector.successor(state.collector.fold(), [carried])
    if carried.partials.keys() != state.carried.partials.keys():  # They may be other ranks'.
        collector.claim_names_anew()
    return state._replace(
        collector=collector,
        carried=carried,
        history=outcome.history,
        skipped_nans=outcome.total.nans,
        synced={},
        sent=None,
    )


def synced(state: State, outcome: Pooled, rank: int) -> State:
    """The state once rank 0 has taken the values of all ranks."""
    total = renamed(state.rules, outcome.total, [FIRST_RANK], THIS_WORKER)
    total.seconds = {PAST: total.longest_seconds()}  # No later time adds to this.
    ledger = total if rank == 0 else Ledger()
    assert state.sent is not None
    own = state.sent.collector.ledger
    ledger.seconds[MERGED_BACK] = own.seconds.get(MERGED_BACK, 0.0)
    ledger.steps = own.steps
    state = put_back(state, [ledger])
    state.collector.claim_names_anew()
    return state._replace(history=outcome.history, synced=total.partials)


def _saved(state: State, now: float, encode: Callable[[Any], Any]) -> dict[str, Any]:
    """What a state dict and a pickle both hold: all but this interval's values."""
    merged = dict(state.collector.ledger.seconds)
    seconds = float(now - state.since) + merged.pop(MERGED_BACK, 0.0)
    shared = {
        "keys": states.save_ledger(state.rules, state.carried, encode),
        "rounds": state.history.rounds,
        "skipped_nans": dict(state.skipped_nans),
    }
    extra = {
        "seconds": seconds,
        "merged_seconds": max(merged.values(), default=0.0),
        "steps": dict(state.collector.ledger.steps),
        "synced": bool(state.synced),
    }
    return {"shared": shared, "extra": extra}


def _local_entries(state: State, ledger: Ledger, encode: Callable[[Any], Any]) -> list[Any]:
    entries = states.save_ledger(state.rules, ledger, encode)
    for entry, (key, partial) in zip(entries, ledger.partials.items()):
        if key in state.synced and partial is state.synced[key]:  # No value has joined it since.
            entry["synced"] = True
    return entries


def state_dict(state: State, comm: Communicator, now: float) -> dict[str, Any]:
    local = _local_entries(state, merge(state.rules, state.collector.fold()), states.encode)
    sealed = states.seal("Metrics", comm, local=local, **_saved(state, now, states.encode))
    mark = sealed["checksum"], 0
    if local and state.knows(mark) is None:  # It may be the very state that was loaded.
        marks = {mark: False}
        state.collector.ledger.marks = newest(state.collector.ledger.marks | marks, MOST_MARKS)
        state.remember(marks)
    return sealed


def for_pickle(state: State, now: float) -> dict[str, Any]:
    """The state in plain types, so that a pickle names no private class."""
    ledgers = state.collector.fold()
    mark = state.mark()
    parts = [
        {
            "keys": _local_entries(state, ledger, _as_it_is),
            "faults": dict(ledger.faults),
            "marks": list(ledger.marks),
            "origin": ledger.origin or mark,
        }
        for ledger in ledgers
    ]
    saved = {"format": states.FORMAT, "parts": parts, "rules": state.rules.given}
    return saved | _saved(state, now, _as_it_is) | {"history": tuple(state.history)}


def _as_it_is(partial: Any) -> Any:
    return partial


def from_pickle(saved: Mapping[str, Any], comm: Communicator, now: float) -> State:
    """Undo `for_pickle`. The communicator is not asked for its rank, as it may have none yet."""
    saved = states.migrated_pickle(saved)
    loader = states.Loader(Rules(saved["rules"]), saved["format"], _as_it_is, misfits="keep")
    state = _loaded(saved, saved["parts"], loader, comm, now)
    return state._replace(history=History(*saved["history"]))


def after_load(
    old: State, saved: Mapping[str, Any], comm: Communicator, now: float, strict: bool
) -> State:
    """The state for this rank, from a state dict whose checksum has been checked."""
    loader = states.Loader(old.rules, saved["format"], states.decode, "raise" if strict else "drop")
    origin = saved["checksum"], 0
    # If it saved this state itself, the copies that it had made before then have the same values.
    marks = [mark for ledger in old.collector.fold() for mark in ledger.marks]
    marks = marks[: marks.index(origin)] if origin in marks else []
    own = {"keys": saved["local"], "faults": {}, "marks": marks, "origin": origin}
    state = _loaded(saved, [own], loader, comm, now)
    if strict:
        _check_nothing_is_lost(saved, state, comm)
    if not states.owns(saved, comm):
        state.collector.inherited = []
        state.collector.claim_names_anew()
    shared = saved["shared"]
    history = History(shared["rounds"], loaded=states.digest(shared))
    return state._replace(number=old.number, history=history)


def _loaded(
    saved: Mapping[str, Any],
    parts: Sequence[Mapping[str, Any]],
    loader: states.Loader,
    comm: Communicator,
    now: float,
) -> State:
    carried = loader.ledger(saved["shared"]["keys"], is_carried=True)
    ledgers = []
    extra = saved["extra"]
    own = Ledger(seconds={PAST: extra["merged_seconds"]}, steps=dict(extra.get("steps", {})))
    synced = {}
    for part in parts:
        ledger = loader.ledger(part["keys"], is_carried=False)
        ledger.faults = part["faults"]
        ledger.marks = dict.fromkeys([*part["marks"], part["origin"]], True)
        ledger.origin = part["origin"]
        if ledger.partials or ledger.faults:
            ledgers.append(ledger)
        for entry in part["keys"]:
            key = states.key_of(entry)
            if entry.get("synced") and key in ledger.partials:
                synced[key] = ledger.partials[key]
    collector = Collector(loader.rules, comm).successor([*ledgers, own], [carried])
    collector.claim_names_anew()
    state = State(collector, now - extra["seconds"], carried, new_number(), new_number(), marks={})
    return state._replace(skipped_nans=dict(saved["shared"]["skipped_nans"]), synced=synced)


def _check_nothing_is_lost(saved: Mapping[str, Any], state: State, comm: Communicator) -> None:
    """If the saving rank had values that it had not pooled, the other ranks will have had some."""
    if comm.rank == 0 and saved["rank"] > 0 and saved["extra"].get("synced"):
        raise ValueError(
            f"This is the state of rank {saved['rank']}, whose values a sync had handed to rank 0. "
            "Load that rank's state, or pass strict=False."
        )
    takes_anothers = comm.rank < saved["size"] and not states.owns(saved, comm)
    keys = [key for ledger in state.collector.inherited for key in ledger.partials]
    unpooled = [key for key in keys if key not in state.synced]
    if not unpooled or not (comm.size < saved["size"] or takes_anothers):
        return
    situation = (
        f"Rank {comm.rank} of {comm.size} is loading a state in which rank {saved['rank']} of "
        f"{saved['size']} had values that it had not pooled"
    )
    advice = "Save right after reduce, log or sync, or load each rank's own state."
    for key in unpooled:
        if isinstance(state.rules.view(key).reducer, Lifetime):
            raise ValueError(
                f"{situation}, so {key.name!r} would lack those of the other ranks for good. "
                f"{advice} To load what there is, pass strict=False."
            )
    warnings.warn(f"{situation}, so one interval lacks the other ranks'. {advice}", stacklevel=4)
