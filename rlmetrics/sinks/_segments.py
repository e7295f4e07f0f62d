"""A log as a sequence of segments, whatever its format, and which of them a rewind moves out."""

import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Segment(NamedTuple):
    """A stretch of a file: a row, something else that belongs there, or damage."""

    size: int  # In bytes.
    step: int | None = None  # None for what is not a row, such as a header.
    is_damaged: bool = False
    warning: str = ""  # What to say when the damage is moved out, if anything.


Log = Iterable[tuple[Path, Iterable[Segment]]]  # Each file with its segments, oldest first.


class Position(NamedTuple):
    """A point in a log: the count of rows before it, and a checksum of their steps."""

    rows: int = 0
    checksum: int = 0

    def after(self, step: int) -> "Position":
        """Return the position after one more row."""
        return Position(self.rows + 1, zlib.crc32(b"%x," % step, self.checksum))


class SavedStep(int):
    """A step to rewind to, with the position at which the log ended when it was saved.

    It is an `int` so that it passes through a subclass's own `rewind(step)`.
    """

    position: Position


def position_of(step: object) -> Position | None:
    """Return the position that a step carries, if it is a `SavedStep`."""
    return step.position if isinstance(step, SavedStep) else None


class Cut:
    """What a rewind moves out of a log. It is given each segment in turn, to keep or to move."""

    def __init__(self) -> None:
        self.spans: dict[Path, list[range]] = {}  # The bytes to move.
        self.damage: list[tuple[Path, Segment]] = []
        self.greatest_kept_step: float = -math.inf
        self._offsets: dict[Path, int] = {}  # Where each file's next segment starts.

    def keep(self, file: Path, segment: Segment) -> None:
        """Leave the next segment of `file` where it is, unless it is damaged."""
        if segment.is_damaged:
            self.damage.append((file, segment))
            self.move(file, segment)
            return
        self._offsets[file] = self._offsets.get(file, 0) + segment.size
        if segment.step is not None:
            self.greatest_kept_step = max(self.greatest_kept_step, segment.step)

    def move(self, file: Path, segment: Segment) -> None:
        """Move the next segment of `file` out."""
        start = self._offsets.get(file, 0)
        stop = start + segment.size
        self._offsets[file] = stop
        spans = self.spans.setdefault(file, [])
        if spans and spans[-1].stop == start:  # Joined, so that a long log needs few spans.
            start = spans.pop().start
        spans.append(range(start, stop))


def cut_after_step(log: Log, last_step: float) -> Cut:
    """Move the rows whose step is above `last_step`, wherever they are."""
    cut = Cut()
    for file, segments in log:
        for segment in segments:
            if segment.step is not None and segment.step > last_step:
                cut.move(file, segment)
            else:
                cut.keep(file, segment)
    return cut


def cut_after_position(log: Log, saved: Position) -> Cut | None:
    """Move the rows after `saved`, whatever their steps. None if the log has no such position."""
    cut = Cut()
    position = Position()
    for file, segments in log:
        for segment in segments:
            if segment.step is None:
                cut.keep(file, segment)
            elif position == saved:
                cut.move(file, segment)
            else:
                cut.keep(file, segment)
                position = position.after(segment.step)
    return cut if position == saved else None
