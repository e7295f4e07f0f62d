"""How the time grows with ten times the keys, values and ranks."""

import cProfile
import pickle
import pstats

import rlmetrics as rlm
from tests.benchmarks.harness import figure, median_times, print_header, print_row, times

MIXED = {"*0": rlm.Window(100), "*1": rlm.Quantiles(0.5), "*2": rlm.Stats(), "*3": rlm.Sum()}


def tree_of(keys, value=1.0):
    return {f"key_{index}": value + index for index in range(keys)}


def adding(keys, adds, rules=None):
    tree = tree_of(keys)

    def work():
        metrics = rlm.Metrics(rules)
        for _ in range(adds):
            metrics.add(tree)
        metrics.reduce()

    return work


class Crowd:
    """Plays any number of ranks. It unpickles their messages, but has no network to wait for."""

    rank = 0

    def __init__(self, size, messages):
        self.size, self.messages = size, messages

    def allgather(self, obj):
        if self.size == 1:
            self.messages.append(pickle.dumps(obj))
        return list(map(pickle.loads, self.messages[-self.size :]))


def reducing(ranks, rules=None):
    messages = []
    for rank in range(ranks):
        metrics = rlm.Metrics(rules, comm=Crowd(1, messages))
        for value in range(3):
            metrics.add(tree_of(100, rank + value / 3))
        metrics.reduce()
    return lambda: rlm.Metrics(rules, comm=Crowd(ranks, messages)).reduce(), sum(map(len, messages))


def calls_made(work):
    """A measure of work that caches and the garbage collector do not blur."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


def main():
    print_header(
        "growth", "Ten times the", "From", "Means only: time", "calls", "Mixed: time", "calls"
    )
    cases = {
        ("keys", "1,000 keys, 100 adds"): lambda n, rules: adding(1000 * n, 100, rules),
        ("values", "20 keys, 10,000 adds"): lambda n, rules: adding(20, 10_000 * n, rules),
        ("ranks", "409 ranks, 100 keys"): lambda n, rules: reducing(409 * n, rules)[0],
    }
    for labels, case in cases.items():
        ratios = []
        for rules in (None, MIXED):
            works = case(1, rules), case(10, rules)
            for few, many in (median_times(works, 7), map(calls_made, works)):
                ratios.append(times(many / few))
        print_row(*labels, *ratios)
    print_header(
        "one reduce of 100 keys",
        "Ranks",
        "Means only, ms",
        "MB received",
        "Mixed, ms",
        "MB received",
    )
    for ranks in (16, 256, 1024, 4096):
        cells = []
        for rules in (None, MIXED):
            work, size = reducing(ranks, rules)
            cells += figure(1000 * median_times([work], 7)[0]), figure(size / 1e6)
        print_row(f"{ranks:,}", *cells)
