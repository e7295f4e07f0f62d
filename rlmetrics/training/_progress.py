"""How far a Logger has come, and the entries on time and memory that this gives each row.

An interval here is the time between two logs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlmetrics._engine import states
from rlmetrics.sinks._rows import Row

NO_ROW = -1


class Progress(NamedTuple):
    """A Logger's counts, and two readings of its clock."""

    started: float  # When the run began, if there had been no downtime.
    since: float  # When this interval began.
    logged_step: int  # Where this interval began.
    iteration: int = 0
    last_row_step: int = NO_ROW  # The greatest step that was logged or written.

    def elapsed(self, now: float) -> float:
        """Return the seconds that the run has taken."""
        return float(now - self.started)

    def interval(self, now: float) -> float:
        """Return the seconds that this interval has taken."""
        return float(now - self.since)


class RankReport(NamedTuple):
    """What each rank sends with its values in `log`."""

    step: int
    elapsed: float
    interval: float
    peak_memory: dict[str, int]
    history: tuple[int, int]  # (iteration, logged step). It must be the same on every rank.


def progress_entries(progress: Progress, reports: Sequence[RankReport]) -> Row:
    """Return the entries that a Logger adds to a row, which are the same on every rank."""
    states.check_same_history("Logger", [report.history for report in reports])
    steps_taken = max(report.step for report in reports) - progress.logged_step
    interval = max(report.interval for report in reports)
    speed = math.nan
    if interval > 0 and steps_taken >= 0:
        speed = steps_taken / interval
    entries = {
        "iteration": progress.iteration,
        "time/elapsed": max(report.elapsed for report in reports),
        "time/interval": interval,
        "time/steps_per_second": speed,
    }
    for report in reports:
        for name, peak in report.peak_memory.items():
            entries[name] = max(peak, entries.get(name, 0))
    return entries
