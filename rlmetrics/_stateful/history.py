"""What the ranks compare in each reduce, to know that they have been through the same."""

from collections.abc import Sequence
from typing import NamedTuple

from rlmetrics._engine.states import check_same_history


class History(NamedTuple):
    rounds: int = 0  # How many reduces have ended.
    loaded: str | None = None  # The digest of a state that was loaded since the last reduce.
    in_doubt: bool = False  # A reduce began here and did not end, but may have on other ranks.


def common_rounds(histories: Sequence[History], carries_keys: Sequence[bool]) -> int:
    """Return the rounds so far, unless the ranks have not been through the same."""
    latest = max(history.rounds for history in histories)
    for rank, history in enumerate(histories):
        if history.in_doubt and history.rounds < latest:
            raise ValueError(
                f"A reduce failed or was interrupted on rank {rank} but ended on another, so its "
                "values would count twice. Load a state on every rank, or reset every rank."
            )
    accounts = []
    for history, carries in zip(histories, carries_keys):
        # While no key is carried over, a rank may reset alone.
        accounts.append((history.loaded, history.rounds if carries else None))
    check_same_history("Metrics", accounts)
    return latest
