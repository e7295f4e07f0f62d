import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import NAN, assert_same, need

gym = need("gymnasium")


class Noisy(gym.Wrapper):
    """CartPole with uneven rewards, whose own statistics are kept in `log`."""

    def __init__(self, log):
        env = gym.make("CartPole-v1", max_episode_steps=20)
        env = gym.wrappers.TransformReward(env, lambda _: self.np_random.integers(1, 9) / 4)
        super().__init__(gym.wrappers.RecordEpisodeStatistics(env))
        self.log = log

    def step(self, action):
        *outcome, info = super().step(action)
        if "episode" in info:
            true = {key: info["episode"][key] for key in "rl"}
            record = {"return": true["r"], "length": true["l"], "truncated": outcome[3]}
            self.log.append({**record, "info": {"episode": true}})
        return *outcome, info


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
@pytest.mark.parametrize("as_list", [False, True])
def test_equals_gymnasiums_statistics_of_each_env(mode, as_list):
    wanted, got = [[], [], []], [[], [], []]
    envs = gym.vector.SyncVectorEnv(
        [lambda log=log: Noisy(log) for log in wanted], autoreset_mode=mode
    )
    envs = gym.wrappers.vector.DictInfoToList(envs) if as_list else envs
    episodes = rlm.Episodes(3, autoreset=mode, ignore=["episode/t"])
    envs.reset(seed=0)
    random = np.random.default_rng(0)
    for _ in range(300):
        _, reward, terminated, truncated, infos = envs.step(random.integers(0, 2, 3))
        for env, record in episodes.step(reward, terminated, truncated, infos).items():
            got[env].append(record)
        if mode.value == "Disabled" and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    assert {record["truncated"] for record in got[0]} == {True, False}
    assert got == wanted


def test_on_a_stable_baselines3_vec_env():
    vec_env = need("stable_baselines3.common.vec_env")
    wanted, got = [[], []], [[], []]
    envs = vec_env.DummyVecEnv([lambda log=log: Noisy(log) for log in wanted])
    episodes = rlm.Episodes(2, autoreset="same_step", ignore=["t", "TimeLimit.*"])
    envs.seed(1)
    envs.reset()
    random = np.random.default_rng(0)
    for _ in range(200):
        _, reward, dones, infos = envs.step(random.integers(0, 2, 2))
        for env, record in episodes.step(reward, dones, infos=infos).items():
            got[env].append(record)
            if infos[env]["TimeLimit.truncated"] != wanted[env][-1]["truncated"]:
                # It fell on the last step allowed, which SB3 does not call a time-out.
                wanted[env][-1]["truncated"] = False
    assert {record["truncated"] for record in got[0]} == {True, False}
    assert got == wanted


def play(episodes, rewards, ends):
    steps = (episodes.step([reward], [end]) for reward, end in zip(rewards, ends))
    return [(record["return"], record["length"]) for step in steps for record in step.values()]


def test_the_reset_step_belongs_to_no_episode():
    episodes = rlm.Episodes(1, autoreset="next_step")
    assert play(episodes, [1, 1, 0, 1, 1], [0, 1, 0, 0, 1]) == [(2, 2)] * 2
    assert play(episodes, [7, 1], [1, 1]) == [(1, 1)]


def test_same_step_episodes_are_not_short():
    assert play(rlm.Episodes(1, autoreset="same_step"), [1] * 9, [0, 0, 1] * 3) == [(3, 3)] * 3


def test_a_time_out_is_reported():
    records = rlm.Episodes(1, autoreset="disabled").step([1], [False], [True])
    assert records == {0: {"return": 1, "length": 1, "truncated": True}}


def test_evaluation_does_not_favour_short_episodes():
    episodes = rlm.Episodes(2, autoreset="same_step", limit=4)
    for _ in range(2):
        lengths, step = [], 0
        while not episodes.finished:
            step += 1
            lengths += [r["length"] for r in episodes.step([1, 1], [True, step % 10 == 0]).values()]
        assert np.mean(lengths) == 5.5
        episodes.reset()
    assert not rlm.Episodes(1, autoreset="same_step").finished


def test_reset_drops_unfinished_episodes_and_pending_resets():
    episodes = rlm.Episodes(3, autoreset="next_step")
    episodes.step([1, 1, 1], [False, False, True])
    episodes.reset([True, False, True])
    assert [r["return"] for r in episodes.step([5, 5, 5], [True] * 3).values()] == [5, 6, 5]


def test_terms_may_come_late_be_missing_or_have_masks():
    episodes = rlm.Episodes(1, autoreset="same_step")
    episodes.step({"goal": [1], "cost": {"fuel": [NAN]}, "_goal": np.array([True])}, [False])
    (record,) = episodes.step({"cost": {"fuel": [-2], "time": [-4]}, "none": None}, [True]).values()
    assert record["terms"] == {"goal": 1, "cost": {"fuel": -2, "time": -4}}
    assert record["return"] == -5


def test_info_keeps_this_envs_scalars():
    infos = {
        "lives": np.array([1, 2]),
        "_lives": np.array([True, False]),
        "cause": np.array(["a", "b"], object),
        "image": np.zeros((2, 3)),
        "debug": {"x": np.ones(2)},
        "deep": {"ok": np.array([True, False]), "object": np.array([object(), 1j])},
    }
    records = rlm.Episodes(2, autoreset="next_step", ignore="debug").step(
        [0, 0], [1, 1], None, infos
    )
    wanted = [
        {"lives": 1, "cause": "a", "deep": {"ok": True}},
        {"cause": "b", "deep": {"ok": False}},
    ]
    assert repr([record["info"] for record in records.values()]) == repr(wanted)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (({"a": [1]}, [0, 0]), ValueError, r"reward 'a' must have shape \(2,\)"),
        (({"a": {"b": [1, 1]}}, [0, 0]), ValueError, "'terms/a' is a number"),
        (([1, 1], [0, 0]), ValueError, "dict of terms"),
        (({"new": [1, 1]}, [0.5, 0]), ValueError, "terminated"),
        (({"a": [1, 1]}, [0, 0], [{}, {}]), TypeError, "truncated"),
        (({"a": [1, 1]}, [1, 1], None, [{}]), ValueError, "infos"),
        (({"a": [1, 1]}, [1, 1], None, [{}, 3]), TypeError, r"infos\[1\]"),
    ],
)
def test_a_bad_step_changes_nothing(arguments, error, words):
    episodes = rlm.Episodes(2, autoreset="same_step", limit=2)
    episodes.step({"a": [1, 1]}, [0, 0])
    with pytest.raises(error, match=words):
        episodes.step(*arguments)
    record = {"return": 2, "length": 2, "truncated": False, "terms": {"a": 2}}
    assert_same(episodes.step({"a": [1, 1]}, [1, 0]), {0: record})


def test_a_bad_mode():
    with pytest.raises(ValueError, match="autoreset"):
        rlm.Episodes(1, autoreset="auto")


def test_same_step_mode_keeps_the_statistics_of_a_vector_wrapper():
    infos = {"episode": {"r": np.array([7.0])}, "next": np.ones(1), "final_info": {"a": np.ones(1)}}
    (record,) = rlm.Episodes(1, autoreset="same_step").step([1], [True], None, infos).values()
    assert record["info"] == {"episode": {"r": 7}, "a": 1}


def test_same_step_terms_that_lack_the_final_step_are_refused():
    terms = {"goal": np.zeros(2), "_goal": np.array([True, False])}
    with pytest.raises(ValueError, match="final_info"):
        rlm.Episodes(2, autoreset="same_step").step(terms, [False, True])


def test_a_discrete_terminal_observation_is_no_metric():
    infos = [{"terminal_observation": 3, "a": 1}]
    assert rlm.Episodes(1, autoreset="same_step").step([1], [1], infos=infos)[0]["info"] == {"a": 1}
