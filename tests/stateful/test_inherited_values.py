"""A copy brings the original's interval along, and warns before a driver counts that twice."""

import copy
import multiprocessing

import pytest

import rlmetrics as rlm
from tests.support import needs_fork, pickled

pytestmark = pytest.mark.filterwarnings("error:This Metrics is a copy")


copies = pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy])


def with_values(*values):
    metrics = rlm.Metrics({"n": rlm.Lifetime()})
    for value in values:
        metrics.add({"n": value})
    return metrics


def total_of(partial):
    driver = with_values()
    driver.merge(partial)
    return driver.reduce().get("n")


@copies
@pytest.mark.parametrize("by_merge", [False, True])
def test_a_drain_that_mixes_inherited_and_new_values_warns(duplicate, by_merge):
    worker = duplicate(with_values(10))
    if by_merge:
        worker.merge(with_values(1).drain())
    else:
        worker.add({"n": 1})
    for each in (duplicate(worker), worker):
        with pytest.warns(UserWarning, match=r"drain\(\) or reduce\(\) on the original") as caught:
            assert total_of(each.drain()) == 11
        assert caught[0].filename == __file__
    worker.add({"n": 2})
    assert total_of(worker.drain()) == 2


@copies
@pytest.mark.parametrize("way_out", ["drain", "reduce"])
def test_both_ways_out_work_before_and_after_copying(duplicate, way_out):
    driver = with_values(10)
    early = duplicate(driver)
    getattr(early, way_out)()
    getattr(driver, way_out)()
    for worker in (early, duplicate(driver), driver):
        worker.add({"n": 1})
        assert total_of(worker.drain()) == 1


@copies
def test_a_copy_that_only_carries_values_back_is_silent(duplicate):
    worker = duplicate(with_values())
    worker.add({"n": 1})
    assert total_of(duplicate(worker).drain()) == 1


def test_a_loaded_state_is_a_resume_and_no_copy():
    resumed = pickled(with_values(5))
    resumed.load_state_dict(with_values(10).state_dict())
    resumed.add({"n": 1})
    assert total_of(resumed.drain()) == 11


@needs_fork
def test_a_forked_child_warns_and_its_parent_does_not():
    metrics = with_values(10)

    def work():
        metrics.add({"n": 1})
        with pytest.warns(UserWarning, match="forked child"):
            metrics.drain()

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    metrics.add({"n": 1})
    assert total_of(metrics.drain()) == 11
