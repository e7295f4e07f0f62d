"""Build what `Episodes` returns: a record for each episode that ends, or one record for all."""

from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, from_numbers
from rlmetrics._engine.rules import NUMBER, STRING, Key, Names
from rlmetrics.training._final_infos import Column, FinalInfos
from rlmetrics.training._ongoing import Ends
from rlmetrics.training._steps import WHOLE_REWARD
from rlmetrics.trees import Path, name_of, nest

Record = dict[str, Any]


def records_by_env(
    ends: Ends, truncated: Array | None, infos: FinalInfos | None
) -> dict[int, Record]:
    """A record of Python numbers for each episode of one step."""
    returns = _returns(ends).tolist()
    flags = _truncated_flags(ends, truncated, infos).tolist()
    records = [
        {"return": total, "length": length, "truncated": flag}
        for total, length, flag in zip(returns, ends.lengths.tolist(), flags)
    ]
    if infos is not None:
        columns = infos.columns.items()
        for episode, record in enumerate(records):
            info = [(path, column[episode]) for path, column in columns if episode in column]
            record["info"] = nest(info)
    if WHOLE_REWARD not in ends.sums:
        terms = [(path, sums.tolist()) for path, sums in ends.sums.items()]
        for episode, record in enumerate(records):
            record["terms"] = nest([(path, sums[episode]) for path, sums in terms])
    return dict(zip(ends.envs.tolist(), records))


def joined_record(ends: Ends, truncated: Array | None, infos: FinalInfos | None) -> Record:
    """One record, with an array in place of each number."""
    record: Record = {
        "return": _returns(ends),
        "length": ends.lengths,
        "truncated": _truncated_flags(ends, truncated, infos),
    }
    if infos is not None:
        _check_names(infos.columns)
        record["info"] = nest((path, _join(path, column)) for path, column in infos.columns.items())
    if WHOLE_REWARD not in ends.sums:
        record["terms"] = nest(ends.sums.items())
    return record


def _returns(ends: Ends) -> Array:
    if WHOLE_REWARD in ends.sums:
        return ends.sums[WHOLE_REWARD]
    with np.errstate(all="ignore"):
        return sum(ends.sums.values(), np.zeros(len(ends.envs)))


def _truncated_flags(ends: Ends, truncated: Array | None, infos: FinalInfos | None) -> Array:
    if truncated is not None:
        return truncated.take(ends.positions)
    flags = np.zeros(len(ends.positions), np.bool_)
    if infos is not None and infos.timed_out:
        flags[infos.timed_out] = True
    return flags


def _check_names(columns: dict[Path, Column]) -> None:
    """Refuse infos that cannot all be in one record."""
    names = Names()
    for path, column in columns.items():
        episode = min(column)
        kind = STRING if isinstance(column[episode], str) else NUMBER
        names.claim([Key(("info", *path), kind)], f"in episode {episode}")


def _join(path: Path, column: Column) -> Array | str:
    """Numbers as an array, or the last of strings."""
    values = [column[episode] for episode in sorted(column)]
    types = set(map(type, values))
    if str not in types:
        return from_numbers(values)
    if len(types) > 1:
        raise ValueError(
            f"{name_of(('info', *path))!r} is a string in one episode but a number in another. "
            "Give one of them another key, or list it in ignore."
        )
    return str(values[-1])
