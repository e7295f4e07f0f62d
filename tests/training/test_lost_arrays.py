"""An array that would be in none of a Logger's files gives one warning."""

import functools
import io
import re

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import CutOffComm, pickled
from tests.support.logs import read_csv

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Renamed(rlm.CSV):
    def rewind(self, step):
        super().rewind(step)


class Summing(rlm.CSV):
    def __call__(self, row, step):
        super().__call__({name: np.sum(value) for name, value in row.items()}, step)


class Plotting(rlm.Console):
    def __call__(self, row, step):
        pass


def console():
    return rlm.Console(io.StringIO())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


@pytest.mark.parametrize("reducer", [rlm.Mean(axis=0), rlm.Concat()], ids=repr)
@pytest.mark.parametrize("kind", [rlm.CSV, Renamed])
def test_log_warns_once_for_each_key(path, kind, reducer):
    metrics = rlm.Metrics({"*": reducer})
    logger = rlm.Logger(metrics, [console(), kind(path), rlm.CSV(path.with_name("other.csv"))])
    with pytest.warns(UserWarning, match="in no file.*derive") as caught:  # noqa: PT031
        for step in range(3):
            metrics.add({"q": [[1, 2], [3, 4]], "v": [[5, 6]]})
            logger.log(step)
    assert [str(warning.message).split()[0] for warning in caught] == ["'q'", "'v'"]
    assert {warning.filename for warning in caught} == {__file__}
    assert len(read_csv(path)) == 3


def test_write_warns_once_even_through_a_pickle(path):
    logger = rlm.Logger(rlm.Metrics(), [rlm.CSV(path)])
    with pytest.warns(UserWarning, match=r"'eval/q' is an array of shape \(2,\)") as caught:
        logger.write({"eval": {"q": [1, 2]}}, 1)
    assert caught[0].filename == __file__
    pickled(logger).write({"eval": {"q": [1, 2]}}, 2)


def test_a_warning_that_is_raised_costs_no_row(path):
    with pytest.raises(UserWarning, match="in no file"):
        rlm.Logger(rlm.Metrics(), [rlm.CSV(path)]).write({"q": [1, 2], "x": 3}, 1)
    assert read_csv(path) == [{"step": "1", "x": "3"}]


def test_the_advice_gives_columns_and_ends_the_warning(path):
    def logged(derive):
        metrics = rlm.Metrics({"q": rlm.Mean(axis=0)})
        metrics.add({"q": [[1, 2], [3, 4]]})
        rlm.Logger(metrics, [rlm.CSV(path)], derive=derive).log(1)
        return read_csv(path)[-1]

    with pytest.warns(UserWarning, match="in no file") as caught:
        logged(None)
    advice = re.search(r"return (.*) from", str(caught[0].message))[1]
    row = logged(eval(f"lambda row: {advice}"))
    assert (row["q/0"], row["q/1"]) == ("2.0", "3.0")


@pytest.mark.parametrize(
    "build",
    [
        lambda path: [],
        lambda path: [console()],
        lambda path: [rlm.CSV(path), rlm.JSONL(path.with_suffix(".jsonl"))],
        lambda path: [rlm.CSV(path), lambda row, step: None],
        lambda path: [rlm.CSV(path), Plotting()],
        lambda path: [Summing(path)],
        lambda path: [functools.partial(rlm.CSV(path))],
    ],
    ids=["none", "console", "jsonl", "function", "own console", "own csv", "wrapped"],
)
def test_no_warning_without_a_csv_or_if_another_sink_may_keep_it(path, build):
    metrics = rlm.Metrics({"q": rlm.Concat()})
    metrics.add({"q": [1, 2]})
    assert rlm.Logger(metrics, build(path)).log(1)["q"].tolist() == [1, 2]


def test_one_element_or_none_loses_nothing(path):
    screen = io.StringIO()
    logger = rlm.Logger(rlm.Metrics(), [rlm.CSV(path), rlm.Console(screen)])
    logger.write({"alpha": np.array([0.97]), "empty": np.empty(0)}, 5)
    assert read_csv(path) == [{"step": "5", "alpha": "0.97"}]
    assert "alpha  0.97\n" in screen.getvalue()


def test_only_the_sinks_of_rank_0_count(path):
    def rank(comm):
        metrics = rlm.Metrics({"q": rlm.Concat()}, comm=comm)
        metrics.add({"q": comm.rank})
        kind = rlm.JSONL if comm.rank == 0 else rlm.CSV
        return rlm.Logger(metrics, [kind(path)]).log(1)["q"].tolist()

    assert run_ranks(rank, 2) == [[0, 1], [0, 1]]
    rlm.Logger(rlm.Metrics(comm=CutOffComm(1, 2)), [rlm.CSV(path)]).write({"q": [1, 2]}, 1)
