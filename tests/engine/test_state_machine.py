"""Interleave every call on several ranks, beside a plain model that keeps every value."""

import copy
import pickle
import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import NAN, CutOffComm, assert_same, pickled, scenario, through_json

pytestmark = pytest.mark.slow

SIZE = 3
VIEWS = ("stats", "window", "concat", "lifetime", "last")
RULES = {**scenario.RULES, "views": {name: scenario.RULES[name] for name in VIEWS}}
STANDING = {"sum", "rate", "window", "lifetime", "ema"}
ranks = st.integers(0, SIZE - 1)
calls = st.lists(
    st.tuples(
        st.sets(st.sampled_from(sorted(RULES)), min_size=4).map(sorted),
        st.integers(-9, 9) | st.floats(-9, 9, width=16) | st.just(NAN),
        st.sampled_from([None, 0, 2, 3]),
        st.none() | st.integers(0, 2),
    ),
    min_size=1,
    max_size=4,
)


class SharedClock:
    """Its copies tell the same time, as those of a real clock do."""

    now = 0

    def __call__(self):
        return self.now


class Model:
    """Keeps each rank's (key, value, weight, step) in arrival order."""

    def __init__(self):
        self.own = [[] for _ in range(SIZE)]
        self.history = {}  # For each key, one list for each interval, oldest value first.

    def peek(self, seconds, only=None):
        twin = copy.deepcopy(self)
        twin.own = [own if only in (None, rank) else [] for rank, own in enumerate(twin.own)]
        return twin.reduce(seconds)

    def reduce(self, seconds):
        results = {}
        keys = {entry[0] for entries in self.own for entry in entries}
        for key in keys | (self.history.keys() & {*STANDING, "views"}):
            arrived = [[entry[1:] for entry in entries if entry[0] == key] for entries in self.own]
            kept = [[e for e in entries if e[0] == e[0] and e[1]] for entries in arrived]
            by_age = sorted(
                (step, Fraction(index + 1, len(entries)), rank, value, weight)
                for rank, entries in enumerate(kept)
                for index, (value, weight, step) in enumerate(entries)
            )
            self.history.setdefault(key, []).append([entry[3:] for entry in by_age])
            everything = [entry[0] for entries in arrived for entry in entries]
            found = results_of(self.history[key], everything, seconds)
            found["views"] = {
                name: found[name] for name in VIEWS if key in keys or name in STANDING
            }
            results[key] = found[key]
        self.own = [[] for _ in range(SIZE)]
        return results


def mean(pairs):
    return statistics.fmean(repeated(pairs)) if pairs else NAN


def repeated(pairs):
    return [value for value, weight in pairs for _ in range(weight)]


def results_of(history, everything, seconds):
    now, ever = history[-1], [pair for pairs in history for pair in pairs]
    values = [value for value, _ in now]
    ema = NAN
    for pairs in filter(None, history):
        ema = mean(pairs) if ema != ema else 0.75 * ema + 0.25 * mean(pairs)
    low, high = (pick(np.array(values or [NAN]).tolist()) for pick in (min, max))
    std = statistics.stdev(repeated(now)) if len(repeated(now)) > 1 else NAN
    return {
        "mean": mean(now),
        "rows": mean(now),
        "low": low,
        "high": high,
        "sum": sum(values),
        "last": values[-1] if values else NAN,
        "stats": {"mean": mean(now), "std": std, "min": low, "max": high, "count": len(now)},
        "concat": np.array(everything),
        "quantiles": dict(zip(["p50", "p90"], np.quantile(values or [NAN], [0.5, 0.9]))),
        "rate": sum(values) / seconds,
        "window": mean(ever[-5:]),
        "lifetime": sum(value for value, _ in ever),
        "ema": ema,
    }


class Ranks(RuleBasedStateMachine):
    """Steps are few or none, so that the rule for ties decides what is newest."""

    def __init__(self):
        super().__init__()
        self.clock, self.model, self.since = SharedClock(), Model(), SharedClock.now
        self.seats = [CutOffComm(rank, SIZE) for rank in range(SIZE)]
        self.metrics = [self.build(seat) for seat in self.seats]

    def build(self, comm=None):
        return rlm.Metrics(RULES, comm=comm, clock=self.clock)

    def record(self, metrics, rank, keys, value, weight, step):
        metrics.add(dict.fromkeys(keys, value), weight=weight, step=step)
        for key in keys:
            earlier = [entry[3] for entry in self.model.own[rank] if entry[0] == key]
            own_step = [-1, *earlier][-1] if step is None else step
            self.model.own[rank].append((key, value, 1 if weight is None else weight, own_step))

    @rule(rank=ranks, calls=calls)
    def add(self, rank, calls):
        for call in calls:
            self.record(self.metrics[rank], rank, *call)

    @rule()
    def save_and_load(self):
        states = [through_json(metrics.state_dict()) for metrics in self.metrics]
        self.metrics = [self.build(seat) for seat in self.seats]
        for metrics, state in zip(self.metrics, states):
            metrics.load_state_dict(state)

    @rule(rank=ranks, by_pickle=st.booleans())
    def go_on_with_a_copy(self, rank, by_pickle):
        original = self.metrics[rank]
        if by_pickle:
            self.metrics[rank], self.seats[rank] = pickle.loads(
                pickle.dumps((original, self.seats[rank]))
            )
        else:
            self.metrics[rank] = copy.deepcopy(original)
        original.add(dict.fromkeys(RULES, 99))

    def on_all_ranks(self, method):
        def rank(comm):
            self.seats[comm.rank].allgather = comm.allgather
            try:
                return method(self.metrics[comm.rank])
            finally:
                del self.seats[comm.rank].allgather

        SharedClock.now += 2
        return run_ranks(rank, SIZE)

    @rule(rank=ranks)
    def peek(self, rank):
        results, seconds = self.on_all_ranks(rlm.Metrics.peek), self.clock.now - self.since
        assert_same(results, [self.model.peek(seconds)] * SIZE)
        assert_same(self.metrics[rank].peek(local=True), self.model.peek(seconds, only=rank))

    @rule(resume_from_rank_0=st.booleans())
    def reduce(self, resume_from_rank_0):
        results = self.on_all_ranks(rlm.Metrics.reduce)
        assert_same(results, [self.model.reduce(self.clock.now - self.since)] * SIZE)
        self.since = self.clock.now
        if resume_from_rank_0:
            state = self.metrics[0].state_dict()
            for metrics in self.metrics:
                metrics.load_state_dict(state)

    def teardown(self):
        self.reduce(resume_from_rank_0=False)


class RanksAndActors(Ranks):
    """Drains move values between workers. Steps are distinct, so what is newest stays exact."""

    step = 0

    def record(self, metrics, rank, keys, value, weight, step):
        self.step += 1
        super().record(metrics, rank, keys, value, weight, self.step + 1000 * (step or 0))

    @rule(rank=ranks, calls=calls)
    def merge_an_actors_drain(self, rank, calls):
        actor = self.build()
        for call in calls:
            self.record(actor, rank, *call)
        self.metrics[rank].merge(pickled(actor.drain()))

    @rule(sender=ranks, receiver=ranks)
    def drain_into_a_rank(self, sender, receiver):
        if self.clock.now > self.since:  # The model has one span of time for each interval.
            self.reduce(resume_from_rank_0=False)
        self.metrics[receiver].merge(self.metrics[sender].drain())
        moved, self.model.own[sender] = self.model.own[sender], []
        self.model.own[receiver] += moved


TestRanks, TestRanksAndActors = Ranks.TestCase, RanksAndActors.TestCase
TestRanks.settings = TestRanksAndActors.settings = settings(stateful_step_count=15)
