"""Time rlmetrics and a peer in turn, in one process, after checking that their answers agree."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.support import assert_same


class Race(NamedTuple):
    work: str
    peer: str
    ours: Callable[[], object]
    theirs: Callable[[], object]
    tolerance: float = 1e-9
    target: str = ""
    prepare: Callable[[], object] = list  # Runs before each side, and is not timed.


class Outcome(NamedTuple):
    race: Race
    ours: float
    theirs: float

    @property
    def ratio(self):
        return self.theirs / self.ours


def timed(function, prepare):
    prepare()
    gc.collect()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def median_times(functions, rounds, prepare=list):
    """Each function's time, as the first one's median times its median ratio to the first.

    A ratio within one round holds even while the speed of the machine drifts between rounds.
    """
    # Otherwise a full collection walks all of torch and Ray, at the cost of whoever triggers it.
    gc.collect()
    gc.freeze()
    times = [[timed(function, prepare) for function in functions] for _ in range(rounds)]
    gc.unfreeze()
    first = statistics.median(row[0] for row in times)
    ratios = zip(*([seconds / row[0] for seconds in row] for row in times))
    return [first * statistics.median(column) for column in ratios]


def check_race(race):
    race.prepare()
    assert_same(race.ours(), race.theirs(), race.tolerance, race.work, floor=race.tolerance)


def run_race(race, rounds):
    check_race(race)
    return Outcome(race, *median_times([race.ours, race.theirs], rounds, race.prepare))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title, *cells):
    print(f"\n## {title}\n")
    print_row(*cells)
    print("|---" * len(cells) + "|")


def figure(number):
    """Three significant digits, without an exponent."""
    return f"{float(f'{number:.3g}'):,g}"


def times(ratio):
    return f"{float(f'{ratio:.2g}'):,g}\N{MULTIPLICATION SIGN}"
