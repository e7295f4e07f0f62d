import copy
import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import INF, NAN, assert_same, need, pickled
from tests.training.test_normalizer import modules_in_pickle, stored_by_release_0_3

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
    episodes.step({"goal": [1], "cost": {"fuel": [0]}, "_goal": np.array([True])}, [False])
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
    record = {"return": 2.0, "length": 2, "truncated": False, "terms": {"a": 2.0}}
    assert_same(episodes.step({"a": [1, 1]}, [1, 0]), {0: record})


def test_a_bad_mode():
    with pytest.raises(ValueError, match="autoreset"):
        rlm.Episodes(1, autoreset="auto")


def test_same_step_mode_keeps_the_statistics_of_a_vector_wrapper():
    infos = {"episode": {"r": np.array([7.0])}, "next": np.ones(1), "final_info": {"a": np.ones(1)}}
    (record,) = rlm.Episodes(1, autoreset="same_step").step([1], [True], None, infos).values()
    assert record["info"] == {"episode": {"r": 7}, "a": 1}


@pytest.mark.parametrize("next_episode", [7, {"id": 7}])
@pytest.mark.parametrize("final", [{}, {"episode": {"r": 2}}])
def test_same_step_mode_leaves_out_what_a_reset_calls_its_episode(next_episode, final):
    info = {"episode": next_episode, "final_info": final}
    for infos in (info, [info]):
        records = rlm.Episodes(1, autoreset="same_step").step([1], [True], infos=infos)
        assert records[0]["info"] == final


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_vector_wrappers_statistics_may_have_another_key(mode, as_list):
    envs = gym.make_vec("CartPole-v1", 2, "sync", vector_kwargs={"autoreset_mode": mode})
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs, stats_key="stats")
    queue = envs.return_queue
    envs = gym.wrappers.vector.DictInfoToList(envs) if as_list else envs
    episodes = rlm.Episodes(2, autoreset=gym.vector.AutoresetMode(mode))
    envs.reset(seed=0)
    records = []
    for _ in range(50):
        records += episodes.step(*envs.step(np.zeros(2, int))[1:]).values()
    assert len(records) > 4
    assert [record["info"]["stats"]["r"] for record in records] == list(queue)


def test_a_nan_reward_makes_its_return_nan_and_metrics_counts_it():
    episodes = rlm.Episodes(1, autoreset="next_step")
    # The second NaN is in a step that is only a reset.
    record = episodes.collect([[1], [NAN], [1], [NAN], [4]], [[0], [0], [1], [0], [1]])
    assert_same(record["return"], np.array([NAN, 4]))
    metrics = rlm.Metrics()
    metrics.add(record)
    assert metrics.reduce()["return"] == 4
    assert metrics.skipped_nans == {"return": 1}


def test_a_nan_term_makes_its_sum_and_the_return_nan():
    (record,) = rlm.Episodes(1, autoreset="same_step").step({"a": [NAN], "b": [2]}, [1]).values()
    assert_same([record["return"], record["terms"]], [NAN, {"a": NAN, "b": 2.0}])


def test_a_mask_clears_the_terms_below_it():
    terms = {"cost": {"fuel": [NAN, 2], "time": [9, 3]}, "_cost": np.array([False, True])}
    record = rlm.Episodes(2, autoreset="next_step").collect(terms, [1, 1])
    assert record["return"].tolist() == [0, 5]


def test_a_step_of_a_few_envs_copies_nothing_of_the_others():
    episodes = rlm.Episodes(40_000, autoreset="next_step", limit=80_000)
    arguments = np.ones(8), np.arange(8) < 4, None, {"a": np.ones(8)}
    episodes.step(*arguments, envs=np.arange(8))
    tracemalloc.start()
    records = episodes.step(*arguments, envs=np.arange(8)[::-1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert {env: record["length"] for env, record in records.items()} == dict.fromkeys(
        range(4, 8), 2
    )
    assert peak < 40_000  # Less than a byte for each env.


def test_a_pickle_of_release_0_3():
    # Rewards of [1, 2, 3], on which env 1 ended, and then 1 for env 0 alone. Each has a quota of 2.
    episodes = stored_by_release_0_3("others")[2]
    ended = episodes.step({"goal": [1, 1, 1]}, [1, 1, 1], infos={"t": np.ones(3)})
    assert {env: (r["return"], r["length"], r["info"]) for env, r in ended.items()} == {
        0: (3, 3, {}),
        2: (4, 2, {}),
    }
    assert episodes.collect({}, np.ones((4, 3)))["length"].tolist() == [1, 1, 1]
    assert episodes.finished


def test_a_pickle_names_no_private_module():
    episodes = rlm.Episodes(
        2, autoreset="next_step", limit=3, ignore=["a/*"], info_reducers={"x": rlm.Max()}
    )
    episodes.step({"term": [1, 2]}, [0, 1], infos={"x": np.ones(2)})
    assert modules_in_pickle(episodes) == {b"rlmetrics.training.episodes"}


def test_same_step_terms_that_lack_the_final_step_are_refused():
    terms = {"goal": np.zeros(2), "_goal": np.array([True, False])}
    with pytest.raises(ValueError, match="final_info"):
        rlm.Episodes(2, autoreset="same_step").step(terms, [False, True])


def test_a_discrete_terminal_observation_is_no_metric():
    infos = [{"terminal_observation": 3, "a": 1}]
    assert rlm.Episodes(1, autoreset="same_step").step([1], [1], infos=infos)[0]["info"] == {"a": 1}


def lists(record):
    return {name: np.asarray(value).tolist() for name, value in rlm.flatten_tree(record).items()}


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_collect_equals_gymnasiums_statistics(mode):
    wanted, metrics = [], rlm.Metrics({"*": rlm.Concat()})
    envs = gym.vector.SyncVectorEnv([lambda: Noisy(wanted)] * 3, autoreset_mode=mode)
    episodes = rlm.Episodes(3, autoreset=mode, ignore=["episode/t"])
    envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(0, 2, (200, 3)):
        _, reward, terminated, truncated, infos = envs.step(actions)
        metrics.add(episodes.collect(reward, terminated, truncated, infos))
        if mode.value == "Disabled" and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    flat = list(map(rlm.flatten_tree, wanted))
    assert lists(metrics.reduce()) == {name: [row[name] for row in flat] for name in flat[0]}


@pytest.mark.parametrize(("module", "convert"), [("torch", "as_tensor"), ("jax.numpy", "asarray")])
def test_a_rollout_of_another_librarys_arrays(module, convert):
    array = getattr(need(module), convert)
    infos = {"score": array([[1, 2], [3, 4]]), "log": {"level": array([0.5, 1.5])}}
    record = rlm.Episodes(2, autoreset="same_step").collect(
        array([[[1.0], [2.0]], [[3.0], [4.0]]]),
        array([[0, 0], [1, 1]]),
        infos=infos,
        envs=array([1, 0]),
    )
    assert lists(record) == {
        **{"return": [6, 4], "length": [2, 2], "truncated": [False, False]},
        **{"info/score": [4, 3], "info/log/level": [1.5, 1.5]},
    }


class Scorer(gym.Env):
    """Episodes last two steps. With a `score`, each has a term of 1, and the last the score."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, score):
        self.score = score

    def reset(self, **options):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"terms": {"alive": 0.0}}
        if self.score:
            info["terms"] |= {"goal": 1.0}
        if self.score and self.time == 2:
            info |= {"score": self.score, "deep": {"score": self.score}}
        return np.zeros(1, np.float32), 0.0, self.time == 2, False, info


@pytest.mark.parametrize("framework", ["torch", "jax.numpy"])
def test_masks_behind_gymnasiums_array_wrappers(framework):
    need("array_api_compat")
    module = need(framework)
    envs = gym.vector.SyncVectorEnv([lambda: Scorer(40.0), lambda: Scorer(None)])
    if framework == "torch":
        envs = gym.wrappers.vector.NumpyToTorch(envs)
    else:
        envs = gym.wrappers.vector.ArrayConversion(envs, np, module)
    stepping, collecting = (rlm.Episodes(2, autoreset="next_step", ignore="terms") for _ in "ab")
    envs.reset()
    for _ in range(2):
        _, _, terminated, truncated, infos = envs.step(module.asarray([0, 0]))
        records = stepping.step(infos["terms"], terminated, truncated, infos)
        joined = collecting.collect(infos["terms"], terminated, truncated, infos)
    assert isinstance(infos["_score"], type(module.asarray([True])))
    assert [r["info"] for r in records.values()] == [{"score": 40, "deep": {"score": 40}}, {}]
    assert lists(joined) == {
        **{"return": [2, 0], "length": [2, 2], "truncated": [False, False]},
        **{"info/score": [40], "info/deep/score": [40]},
        **{"terms/alive": [0, 0], "terms/goal": [2, 0]},
    }


@pytest.fixture(params=["numpy", "torch", "jax.numpy"])
def array(request):
    return need(request.param).asarray


def test_any_frameworks_bools_mask_the_final_infos_of_a_rollout(array):
    final = {3: array([[0, 0], [40, 0]]), "_3": array([[False, False], [True, False]])}
    infos = {"final_info": final, "_final_info": array([[False, False], [True, True]])}
    infos |= {"lives": array([[7, 1], [1, 1]]), "_lives": array([[True, True], [True, True]])}
    ended = [[1, 0], [1, 1]]
    record = rlm.Episodes(2, autoreset="same_step").collect(np.ones((2, 2)), ended, infos=infos)
    assert lists(record["info"]) == {"3": [40], "lives": [7]}


def test_any_frameworks_bools_mask_reward_terms_and_env_ids(array):
    terms = {"goal": array([2.0, 0.0]), "_goal": array([True, False])}
    infos = {"env_id": array([0, 0]), "_env_id": array([True, False])}
    episodes = rlm.Episodes(2, autoreset="same_step")
    assert episodes.step(terms, [1, 0], infos=infos)[0]["terms"] == {"goal": 2}
    with pytest.raises(ValueError, match="final_info"):
        episodes.step(terms, [0, 1])
    with pytest.raises(ValueError, match="env_id"):
        episodes.step(terms, [0, 0], infos={**infos, "_env_id": array([True, True])})


def test_only_bools_beside_their_key_are_a_mask(array):
    infos = {"a": array([1, 2]), "_a": array([1, 0]), "_alone": array([True, False])}
    record = rlm.Episodes(2, autoreset="same_step").collect([0, 0], [1, 1], infos=infos)
    assert lists(record["info"]) == {"a": [1, 2], "_a": [1, 0], "_alone": [True, False]}


def test_the_masks_of_a_tensordict():
    torch = need("torch")
    infos = {"a": torch.tensor([40, 0]), "_a": torch.tensor([True, False])}
    infos = need("tensordict").TensorDict({**infos, "_alone": infos["_a"]}, [2])
    record = rlm.Episodes(2, autoreset="same_step").collect([0, 0], [1, 1], infos=infos)
    assert lists(record["info"]) == {"a": [40], "_alone": [True, False]}


def test_a_last_axis_of_one_is_read():
    infos = [{}, {"episode": {"r": np.array([7.0], np.float32), "l": np.array([1], np.int32)}}]
    records = rlm.Episodes(2, autoreset="same_step").step(
        np.ones((2, 1)), np.array([[False], [True]]), np.zeros((2, 1)), infos
    )
    info = {"episode": {"r": 7.0, "l": 1}}
    assert repr(records) == repr(
        {1: {"return": 1.0, "length": 1, "truncated": False, "info": info}}
    )


def test_an_array_of_one_object_is_that_object():
    infos = {"big": np.array(2**70), "each": np.array([[None], [2]]), "date": np.zeros(2, "M8[s]")}
    records = rlm.Episodes(2, autoreset="same_step").step([0, 0], [1, 1], infos=infos)
    assert [record["info"] for record in records.values()] == [
        {"big": 2**70},
        {"big": 2**70, "each": 2},
    ]


def test_final_infos_may_be_an_array_of_dicts():
    infos = {
        "final_info": np.array([{"a": 1}, None, {"a": 3, "episode": {"r": np.ones(1)}}]),
        "a": np.array([7, 8, 9]),
        "episode": {"r": np.array([4.0, 5.0, 6.0])},
    }
    record = rlm.Episodes(3, autoreset="same_step").collect([0] * 3, [1] * 3, infos=infos)
    assert lists(record["info"]) == {"a": [1, 8, 3], "episode/r": [4, 5, 1]}


def test_what_describes_the_whole_batch_goes_to_each_episode():
    infos = {"level": 3, "speed": np.ones(1), "map": "ice", "each": [1, 2.5], "other": [1, 2, 3]}
    record = rlm.Episodes(2, autoreset="same_step").collect([0, 0], [1, 1], infos=infos)
    assert lists(record["info"]) == {
        "level": [3, 3],
        "speed": [1, 1],
        "map": "ice",
        "each": [1, 2.5],
    }


@pytest.mark.parametrize("ignore", [(), "TimeLimit.*"])
def test_collect_reads_stable_baselines3s_time_outs(ignore):
    infos = [{"TimeLimit.truncated": True}, {}, {"TimeLimit.truncated": False}]
    episodes = rlm.Episodes(3, autoreset="same_step", ignore=ignore)
    record = episodes.collect([0] * 3, [1] * 3, infos=infos)
    assert record["truncated"].tolist() == [True, False, False]
    assert lists(record["info"]) == ({} if ignore else {"TimeLimit.truncated": [True, False]})


def test_a_dataclass_in_an_info_is_left_out():
    state = dataclasses.make_dataclass("State", ["x"])(np.ones(1))
    for infos in ({"state": state, "a": np.ones(1)}, [{"state": state, "a": 1}]):
        records = rlm.Episodes(1, autoreset="same_step").step([0], [1], infos=infos)
        assert records[0]["info"] == {"a": 1}


def test_no_rows_or_no_steps_change_nothing():
    episodes = rlm.Episodes(2, autoreset="next_step")
    episodes.step([1, 1], [0, 1])
    assert episodes.step([], [], infos=[], envs=[]) == {}
    assert episodes.collect(np.empty((0, 2)), np.empty((0, 2)), infos={}) == {}
    assert episodes.step([1, 1], [1, 1]) == {0: {"return": 2, "length": 2, "truncated": False}}


def test_infinite_and_huge_rewards_are_data():
    rewards = [[INF, 1e308, 10**400], [-INF, 1e308, 1]]
    record = rlm.Episodes(3, autoreset="same_step").collect(rewards, [[0] * 3, [1] * 3])
    assert_same(record["return"], np.array([NAN, INF, INF]))


def test_inputs_and_records_stay_the_callers():
    episodes, buffers = rlm.Episodes(2, autoreset="next_step"), np.ones((2, 2))
    ended, envs = np.array([True, False]), np.array([0, 1])
    record = episodes.collect(buffers[0], ended, ended, {"a": buffers[1]}, envs=envs)
    buffers[:], ended[:], envs[:] = 9, False, 0
    assert lists(record) == {"return": [1], "length": [1], "truncated": [True], "info/a": [1]}
    for column in rlm.flatten_tree(record).values():
        column[:] = 1
    assert episodes.step([1, 1], [1, 1]) == {1: {"return": 2, "length": 2, "truncated": False}}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_goes_on_by_itself(duplicate):
    episodes = rlm.Episodes(2, autoreset="next_step", limit=3)
    episodes.step([1, 1], [1, 0])
    for each in (duplicate(episodes), episodes):
        assert lists(each.collect(np.ones((2, 2)), np.ones((2, 2))))["length"] == [2, 1]
        assert each.finished


@pytest.mark.parametrize(
    "infos", [{"env_id": np.array([1, 0], np.int32)}, [{"env_id": 0}, {"env_id": 3}]]
)
def test_rows_of_other_envs_are_refused(infos):
    episodes = rlm.Episodes(2, autoreset="same_step")
    for call in (episodes.step, episodes.collect, episodes.step):
        with pytest.raises(ValueError, match=r"env_id.*envs="):
            call([1, 1], [0, 0], infos=infos)
    assert episodes.collect([1, 1], [1, 1])["length"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("infos", "envs"),
    [
        ({"env_id": np.array([1, 0])}, range(2)),
        ({"env_id": np.arange(2)}, None),
        ({"env_id": np.array([0, 0]), "_env_id": np.array([True, False])}, None),
        ({"env_id": np.array([1.0, 0.0])}, None),
        ({"env_id": "CartPole-v1"}, None),
        ({"env_id": 7}, None),
        ([{"env_id": 0}, {}], None),
    ],
)
def test_an_env_id_that_swaps_no_rows_is_taken(infos, envs):
    episodes = rlm.Episodes(2, autoreset="same_step")
    assert list(episodes.step([1, 1], [1, 1], infos=infos, envs=envs)) == [0, 1]


ROLLOUT = np.ones((3, 2))


@pytest.mark.parametrize(
    ("call", "changes", "error", "words"),
    [
        ("step", {"reward": ROLLOUT, "terminated": ROLLOUT}, ValueError, r"terminated.*\(3, 2\)"),
        ("step", {"reward": [[1, 1]]}, ValueError, r"reward must have shape \(2,\) or \(2, 1\)"),
        ("step", {"envs": [[0, 1]]}, ValueError, r"envs must have shape \(n,\)"),
        ("step", {"envs": [1]}, ValueError, r"terminated must have shape \(1,\)"),
        ("step", {"envs": [1, 1]}, ValueError, "envs has env 1 twice"),
        ("step", {"envs": [0, 2]}, ValueError, "envs must be from 0 to .*1, got 2"),
        ("step", {"envs": [0, -1]}, ValueError, "envs must be from 0 .* got -1"),
        ("step", {"envs": [0, 2**70]}, ValueError, "envs must be from 0"),
        ("step", {"envs": [0.0, 1.0]}, TypeError, "envs must hold env indexes"),
        ("step", {"envs": [False, True]}, TypeError, "envs .*flatnonzero"),
        ("step", {"envs": 1}, ValueError, "envs must have shape"),
        ("collect", {"reward": ROLLOUT.T}, ValueError, r"reward must have shape \(3, 2\)"),
        ("collect", {"reward": [1, 1]}, ValueError, r"reward must have shape \(3, 2\)"),
        ("collect", {"terminated": ROLLOUT.T}, ValueError, r"terminated .*got \(2, 3\)"),
        ("collect", {"terminated": np.ones((3, 2, 2))}, ValueError, "terminated must have shape"),
        ("collect", {"truncated": ROLLOUT[:2]}, ValueError, "truncated must have shape"),
        ("collect", {"truncated": ROLLOUT * NAN}, ValueError, "truncated must hold bools"),
        ("collect", {"envs": [[0, 1], [1, 0], [0, 0]]}, ValueError, "envs has env 0 twice"),
        ("collect", {"envs": [[0, 1], [1, 0]]}, ValueError, r"terminated must have shape \(2, 2"),
        ("collect", {"envs": [[[0, 1]]]}, ValueError, r"envs must have shape \(n,\) or \(T, n\)"),
        ("collect", {"infos": [{}, {}, {}]}, TypeError, "rollout"),
        ("collect", {"infos": {"a": {"b": np.ones(2)}}}, ValueError, r"infos\['a/b'\].*\(3, 2\)"),
        ("collect", {"infos": {"a": ROLLOUT, "_a": np.ones(2, bool)}}, ValueError, "'_a'"),
        ("step", {"infos": [{}, 3], "envs": [1, 0]}, TypeError, r"infos\[1\]"),
        ("collect", {"infos": {"a": [[1, "x"]] * 3}, "envs": [1, 0]}, ValueError, "info/a"),
        ("collect", {"infos": {"a": [[1, "x"]] * 3}}, ValueError, "'info/a'.* a string"),
        ("collect", {"infos": {"a": [[1, {"b": 1}]] * 3}}, ValueError, "'info/a' is a number"),
        ("collect", {"infos": {"a/b": 1, "a": {"b": 1}}}, ValueError, "the name 'info/a/b'"),
    ],
)
def test_bad_shapes_and_envs_change_nothing(call, changes, error, words):
    episodes = rlm.Episodes(2, autoreset="next_step", limit=2)
    episodes.step([1, 1], [0, 0])
    before, ones = pickle.dumps(episodes), ROLLOUT if call == "collect" else ROLLOUT[0]
    with pytest.raises(error, match=words):
        getattr(episodes, call)(**{"reward": ones, "terminated": ones, **changes})
    assert pickle.dumps(episodes) == before
    assert lists(episodes.collect([1, 1], [1, 1]))["length"] == [2, 2]


COST_REDUCERS = {
    "cost": rlm.Sum(),
    "speed": rlm.Mean(),
    "task/success": rlm.Max(),
    "task/margin": rlm.Min(),
}


class Costly(gym.Wrapper):
    """CartPole with infos on some steps, which keeps its own account of each episode in `log`."""

    def __init__(self, log):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=12))
        self.log = log

    def reset(self, **options):
        self.seen = {name: [] for name in COST_REDUCERS}
        observation, _ = super().reset(**options)
        return observation, {"cost": 1000, "task": {"success": True, "margin": -1000.0}}

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        random = self.np_random
        info = {"speed": random.normal(), "task": {"success": random.random() < 0.05}}
        if random.random() < 0.2:
            info["cost"] = int(random.integers(1, 4))
            info["task"]["margin"] = random.random()
        for name, value in rlm.flatten_tree(info).items():
            self.seen[name].append(value)
        if terminated or truncated:
            cost, speed, success, margin = self.seen.values()
            task = {"success": float(max(success)), "margin": min(margin, default=NAN)}
            self.log.append({"cost": float(sum(cost)), "speed": np.mean(speed), "task": task})
        return observation, reward, terminated, truncated, info


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
@pytest.mark.parametrize("as_list", [False, True])
def test_reduced_infos_equal_the_accounts_of_gymnasiums_envs(mode, as_list):
    wanted = []
    envs = gym.vector.SyncVectorEnv([lambda: Costly(wanted)] * 3, autoreset_mode=mode)
    envs = gym.wrappers.vector.DictInfoToList(envs) if as_list else envs
    episodes = rlm.Episodes(3, autoreset=mode, info_reducers=COST_REDUCERS)
    envs.reset(seed=0)
    got = []
    for actions in np.random.default_rng(0).integers(0, 2, (200, 3)):
        _, reward, terminated, truncated, infos = envs.step(actions)
        got += [r["info"] for r in episodes.step(reward, terminated, truncated, infos).values()]
        if mode.value == "Disabled" and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    assert {info["task"]["success"] for info in got} == {0, 1}
    assert 0 in [info["cost"] for info in got]
    assert_same(got, wanted)


def test_reduced_infos_equal_the_accounts_of_stable_baselines3s_envs():
    wanted = []
    envs = need("stable_baselines3.common.vec_env").DummyVecEnv([lambda: Costly(wanted)] * 3)
    episodes = rlm.Episodes(
        3, autoreset="same_step", ignore="TimeLimit.*", info_reducers=COST_REDUCERS
    )
    envs.seed(0)
    envs.reset()
    got = []
    for actions in np.random.default_rng(0).integers(0, 2, (200, 3)):
        _, reward, dones, infos = envs.step(actions)
        got += [record["info"] for record in episodes.step(reward, dones, infos=infos).values()]
    assert len(got) > 40
    assert_same(got, wanted)


def costs(**options):
    return rlm.Episodes(2, autoreset="same_step", info_reducers={"cost": rlm.Sum()}, **options)


def test_a_reduced_info_in_a_rollout_of_any_framework(array):
    infos = {"cost": array([[2, 9], [0, 1], [3, 9], [0, 1]])}
    infos["_cost"] = infos["cost"] < 9
    record = costs().collect(np.ones((4, 2)), [[0, 0]] * 3 + [[1, 1]], infos=infos)
    assert record["info"]["cost"].tolist() == [5, 2]


def test_a_final_info_without_a_mask_counts_only_for_envs_that_ended():
    episodes = costs()
    infos = {"cost": np.array([1, 1]), "final_info": {"cost": np.array([50, 50])}}
    episodes.step([0, 0], [0, 0], infos=infos)
    assert episodes.step([0, 0], [0, 1], infos=infos)[1]["info"] == {"cost": 51}


def test_a_reduced_info_of_none_is_missing_and_one_of_nan_is_nan():
    episodes = costs(ignore="**")
    episodes.step([0, 0], [0, 0], infos=[{"cost": None}, {"cost": NAN}])
    record = episodes.collect([0, 0], [1, 1], infos={"cost": 2, "other": 1})
    assert_same(record["info"], {"cost": np.array([2, NAN])})


def test_reduced_infos_survive_a_pickle_but_not_a_reset():
    episodes = rlm.Episodes(2, autoreset="same_step", info_reducers={"a/b": rlm.Min()})
    episodes.step([0, 0], [0, 0], infos={"a/b": np.array([1, 1])})
    episodes = pickled(episodes)
    episodes.reset([True, False])
    record = episodes.collect([0, 0], [1, 1], infos={"a/b": np.array([5, 5])})
    assert lists(record["info"]) == {"a/b": [5, 1]}


@pytest.mark.parametrize(
    ("infos", "error"),
    [
        (None, ValueError),
        ({"cost": np.ones((2, 3))}, TypeError),
        ({"cost": [1, 2, 3]}, TypeError),
        ({"cost": {"fuel": np.ones(2)}}, TypeError),
        ([{"cost": 1}, {"cost": "high"}], TypeError),
        ([{"cost": 1}, {"cost": [1, 2]}], TypeError),
    ],
)
def test_a_reduced_info_that_is_no_number_is_refused_and_changes_nothing(infos, error):
    episodes = costs()
    with pytest.raises(error, match="info_reducers"):
        episodes.step([1, 1], [0, 0], infos=infos)
    record = episodes.collect([1, 1], [1, 1], infos={})
    assert (record["length"].tolist(), record["info"]["cost"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    ("info_reducers", "error"),
    [
        (["cost"], TypeError),
        ({"cost": "sum"}, TypeError),
        ({"cost": rlm.Sum}, TypeError),
        ({"cost": rlm.Last()}, TypeError),
        ({"cost": rlm.Mean(axis=0)}, TypeError),
        ({"cost": type("Scaled", (rlm.Sum,), {})()}, TypeError),
        ({3: rlm.Sum()}, TypeError),
        ({"cost": rlm.Sum(), "cost/fuel": rlm.Sum()}, ValueError),
    ],
)
def test_bad_info_reducers(info_reducers, error):
    with pytest.raises(error, match="info_reducers"):
        rlm.Episodes(1, autoreset="same_step", info_reducers=info_reducers)
