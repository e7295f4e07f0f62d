"""In `add`, an array of bools `_key` says which envs gave `key`."""

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import NAN, assert_same, need
from tests.support.devices import jax_cpu, lazy

FORMS = {
    "numpy": lambda: np.array,
    "lists": lambda: list,
    "torch": lambda: need("torch").tensor,
    "lazy": lambda: lazy().put,
    "jax": lambda: jax_cpu().put,
}


def reduced(tree, rules=None, weight=None):
    metrics = rlm.Metrics(rules)
    for _ in range(2):  # The second time, the keys are known.
        metrics.add(tree, weight=weight)
    return metrics.reduce()


@pytest.mark.parametrize("form", FORMS)
def test_a_mask_picks_the_rows_of_its_key_and_of_all_below_it(form):
    array = FORMS[form]()
    values = array([0.0, 30.0, 6.0])
    some = array([False, True, True])
    fewer = array([True, True, False])
    episode = {"r": values, "l": values, "_l": fewer, "all": 5.0, "name": "a"}
    tree = {"r": values, "_r": some, "episode": episode, "_episode": some, 3: values, "_3": fewer}
    wanted = {"r": 18.0, "episode": {"r": 18.0, "l": 30.0, "all": 5.0, "name": "a"}, 3: 15.0}
    assert_same(reduced(tree), wanted)
    assert reduced({"r": values, "_r": some}, {"r": rlm.Concat()})["r"].tolist() == [30, 6] * 2
    assert reduced({"r": values, "_r": some}, weight=array([9.0, 1.0, 3.0])) == {"r": 12}


def test_a_mask_on_a_device_is_not_waited_for():
    device = lazy()
    metrics = rlm.Metrics()
    values = np.array([0.0, 30.0])
    with device.reads() as reads:
        metrics.add({"r": values, "_r": device.put([False, True])})
    values[:] = 0
    assert (reads, metrics.reduce()) == ([], {"r": 30})


def test_a_number_as_weight_is_shared_by_the_rows_that_remain():
    metrics = rlm.Metrics()
    metrics.add({"r": np.array([0.0, 30.0]), "_r": np.array([False, True])}, weight=2)
    metrics.add({"r": 0.0}, weight=1)
    assert metrics.reduce() == {"r": 20}


def test_what_is_masked_out_is_neither_checked_nor_counted():
    gaps = np.array([None, np.array([1.0, 3.0])], object)
    metrics = rlm.Metrics()
    mask = np.array([False, True])
    metrics.add({"final_obs": gaps, "_final_obs": mask, "x": np.array([NAN, 1]), "_x": mask})
    assert (metrics.reduce(), metrics.skipped_nans) == ({"final_obs": 2, "x": 1}, {})


@pytest.mark.parametrize("other", [True, np.array([0, 1]), np.array([[False, True]])], ids=repr)
def test_any_other_key_with_an_underscore_is_a_metric(other):
    result = reduced({"r": [0, 30], "_r": other, "_alone": np.array([False, True])})
    assert result == {"r": 15, "_r": np.mean(other), "_alone": 0.5}


def test_a_mask_of_another_length_is_refused():
    metrics = rlm.Metrics()
    with pytest.raises(ValueError, match=r"'r'.*\(3,\).*mask"):
        metrics.add({"x": 1, "r": np.ones(3), "_r": np.array([True, False])})
    assert metrics.reduce() == {}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_infos_of_a_real_vector_env(mode):
    gym = need("gymnasium")

    def make():
        return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), buffer_length=1000)

    envs = gym.vector.SyncVectorEnv([make] * 4, autoreset_mode=gym.vector.AutoresetMode(mode))
    envs.reset(seed=0)
    envs.action_space.seed(0)
    metrics = rlm.Metrics()
    for _ in range(200):
        metrics.add(envs.step(envs.action_space.sample())[-1])
    result = metrics.reduce()
    returns = [each for env in envs.envs for each in env.return_queue]
    assert result.get("final_info", result)["episode"]["r"] == pytest.approx(np.mean(returns))
    assert not [name for name in rlm.flatten_tree(result) if "/_" in f"/{name}"]


def test_the_weight_of_an_env_goes_with_all_of_its_array():
    rows = np.empty(3, object)
    rows[:2] = np.array([1, 2]), np.array([30, 40])
    infos = {"x": rows, "_x": np.array([True, True, False])}
    assert reduced(infos, weight=np.array([3.0, 1.0, 5.0])) == {"x": (3 * 3 + 70) / 8}
