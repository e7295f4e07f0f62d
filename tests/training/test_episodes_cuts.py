"""However a run is cut into calls of `step` and `collect`, it gives a plain model's episodes."""

import collections
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmetrics as rlm
from tests.support import NAN, assert_same

MODES = ("next_step", "same_step", "disabled")


def random_info(random):
    """One env's info, and the flat part of it that a record keeps."""
    kept = {
        "lives": int(random.integers(5)),
        "episode/r": int(random.integers(99)) / 4,
        "deep/down/won": bool(random.integers(2)),
        "cause": str(random.choice(["fell", "won", "left"])),
    }
    kept = {name: value for name, value in kept.items() if random.random() < 0.7}
    info = {"image": np.zeros((2, 3)), "secret": 1.0}
    for name, value in kept.items():
        *parents, key = name.split("/")
        branch = info
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = np.array([value]) if key == "r" else value
    return info, kept


def batch(infos, shape):
    """Dicts as one dict of arrays with masks, as in Gymnasium. None is an env without a dict."""
    batched = {}
    for key in dict.fromkeys(key for info in infos for key in info or ()):
        values = [(info or {}).get(key) for info in infos]
        some = next(value for value in values if value is not None)
        if isinstance(some, dict):
            batched[key] = batch(values, shape)
        else:
            filled = [some if value is None else value for value in values]
            array = np.array(filled, object if isinstance(some, str) else None)
            batched[key] = array.reshape(shape + array.shape[1:])
        batched[f"_{key}"] = np.reshape([value is not None for value in values], shape)
    return batched


def random_run(random, mode, num_envs, rows, terms):
    """For each step, a list of what happens to each env that takes it."""
    for _ in range(24):
        step = []
        for env in range(num_envs) if rows is None else random.permutation(num_envs)[:rows]:
            rewards = [NAN if random.random() < 0.05 else random.normal() for _ in range(1 + terms)]
            flags = random.random() < 0.25, random.random() < 0.15
            info, kept = random_info(random)
            if mode == "same_step" and any(flags) and random.random() < 0.8:
                outer, outer_kept = random_info(random)
                info = {**outer, "final_info": info}
                kept = {name: v for name, v in outer_kept.items() if name == "episode/r"} | kept
            step.append((int(env), rewards, *flags, info, kept))
        yield step


def play_one_env(run, env, mode, quota, terms, infos):
    """The time, the env and the flat record of each of its episodes."""
    episode, resetting = [], False
    for time, step in enumerate(run):
        for _, rewards, terminated, truncated, _, kept in (row for row in step if row[0] == env):
            if resetting:
                resetting = False
                continue
            episode.append(rewards)
            if terminated or truncated:
                sums = [0.0] * len(rewards)
                for row in episode:
                    sums = [s + r for s, r in zip(sums, row)]
                record = {"return": sum(sums), "length": len(episode), "truncated": truncated}
                if terms:
                    record |= {"terms/goal": sums[0], "terms/cost/fuel": sums[1]}
                if infos:
                    record |= {f"info/{name}": value for name, value in kept.items()}
                if quota > 0:
                    yield time, env, record
                episode, resetting, quota = [], mode == "next_step", quota - 1


def arguments(random, steps, timed, terms, infos, named):
    """The arguments of one call for `steps`, in any of the forms that it accepts."""
    shape = (len(steps), len(steps[0])) if timed else (len(steps[0]),)
    envs, rewards, terminated, truncated, dicts, _ = zip(*itertools.chain(*steps))

    def shaped(values, *dtypes):
        array = np.array(values, dtypes[random.integers(len(dtypes))])
        array = array.reshape(shape + (1,) * random.integers(2))
        return array.tolist() if random.random() < 0.2 else array

    reward, *others = (shaped(values, float) for values in zip(*rewards))
    as_list = not timed and random.random() < 0.4
    return {
        "reward": {"goal": reward, "cost": {"fuel": others[0]}} if terms else reward,
        "terminated": shaped(terminated, bool, np.float32),
        "truncated": shaped(truncated, bool, np.uint8),
        "infos": None if not infos else list(dicts) if as_list else batch(dicts, shape),
        "envs": np.reshape(envs, shape) if named else None,
    }


def joined(records):
    """Flat records as one, with a list for each number and the last of each string."""
    columns = {}
    for record in records:
        for name, value in record.items():
            columns[name] = value if isinstance(value, str) else [*columns.get(name, []), value]
    return columns


def exactly(flat):
    """A flat record in a form that tells 1 from 1.0 and True."""
    return {name: repr(with_wide_integers(value)) for name, value in flat.items()}


def with_wide_integers(value):
    """On Windows, numpy 1 makes int32 of Python's ints."""
    if isinstance(value, np.ndarray) and value.dtype == np.dtype(int):
        return value.astype(np.int64)
    return value


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=30)
@given(
    num_envs=st.integers(1, 4),
    terms=st.booleans(),
    infos=st.booleans(),
    limit=st.none() | st.integers(0, 14),
    seed=st.integers(0, 2**32),
    data=st.data(),
)
def test_any_cut_gives_the_same_episodes(mode, num_envs, terms, infos, limit, seed, data):
    random, rows = np.random.default_rng(seed), data.draw(st.none() | st.integers(1, num_envs))
    run = list(random_run(random, mode, num_envs, rows, terms))
    quotas = [
        math.inf if limit is None else len(range(e, limit, num_envs)) for e in range(num_envs)
    ]
    wanted = sorted(
        episode
        for env, quota in enumerate(quotas)
        for episode in play_one_env(run, env, mode, quota, terms, infos)
    )
    episodes = rlm.Episodes(num_envs, autoreset=mode, limit=limit, ignore=["secret"])
    rules = {"*": rlm.Concat()}
    as_they_come, one_by_one, start = rlm.Metrics(rules), rlm.Metrics(rules), 0
    while start < len(run):
        call = random.choice(["step", "collect", "rollout"])
        stop = start + (random.integers(1, 9) if call == "rollout" else 1)
        given = arguments(random, run[start:stop], call == "rollout", terms, infos, bool(rows))
        due = [(env, record) for time, env, record in wanted if start <= time < stop]
        if call == "step":
            records = episodes.step(**given)
            got = [(env, exactly(rlm.flatten_tree(record))) for env, record in records.items()]
            assert got == [(env, exactly(record)) for env, record in due]
        else:
            records = {None: episodes.collect(**given)}
            columns = rlm.flatten_tree(records[None]).items()
            lists = {name: c if type(c) is str else c.tolist() for name, c in columns}
            assert exactly(lists) == exactly(joined(record for _, record in due))
            assert due or records[None] == {}
        for record in records.values():
            as_they_come.add(record)
        start = stop
    for _, _, record in wanted:
        one_by_one.add(record)
    results = rlm.flatten_tree(as_they_come.reduce()), one_by_one.reduce()
    assert exactly(results[0]) == exactly(results[1])
    assert episodes.finished == (len(wanted) == limit)


@given(
    shape=st.sampled_from([(1,), (3,), (1, 1), (3, 3), (4, 2)]),
    last_axes=st.sampled_from([(), (1,), (1, 1), (5,)]),
    dtype=st.sampled_from(["f4", "f8", "i2", "u8", "?"]),
    seed=st.integers(0, 2**32),
)
def test_an_info_array_read_at_once_equals_one_read_by_element(shape, last_axes, dtype, seed):
    random = np.random.default_rng(seed)
    values = (9 * random.random(shape + last_axes) - 1).clip(0).astype(dtype)
    ended, mask = random.random((2, *shape)) < 0.7

    def read(array):
        episodes = rlm.Episodes(shape[-1], autoreset="same_step")
        record = episodes.collect(np.ones(shape), ended, infos={"x": array, "_x": mask})
        return exactly({key: column.tolist() for key, column in record.get("info", {}).items()})

    assert read(values) == read(values.astype(object))


REDUCERS = {rlm.Sum: np.sum, rlm.Mean: np.mean, rlm.Min: np.min, rlm.Max: np.max}


def reduced_by_numpy(run, mode, name, reducer):
    """For each episode, in order of ending, the result of the values that its steps gave."""
    ongoing = collections.defaultdict(list)
    resetting = set()
    for step in run:
        for env, _, terminated, truncated, info, _ in sorted(step, key=lambda row: row[0]):
            if env in resetting:
                resetting.remove(env)
                continue
            flat = rlm.flatten_tree(info.get("final_info", info))
            if name in flat:
                ongoing[env].append(float(flat[name]))
            if terminated or truncated:
                values = ongoing.pop(env, [])
                yield REDUCERS[reducer](values) if values or reducer is rlm.Sum else NAN
                if mode == "next_step":
                    resetting.add(env)


@given(
    mode=st.sampled_from(MODES),
    name=st.sampled_from(["lives", "deep/down/won", "never"]),
    reducer=st.sampled_from(list(REDUCERS)),
    rows=st.none() | st.integers(1, 3),
    seed=st.integers(0, 2**32),
)
def test_any_cut_gives_the_reduced_infos_of_numpy(mode, name, reducer, rows, seed):
    random = np.random.default_rng(seed)
    run = list(random_run(random, mode, 3, rows, terms=False))
    episodes = rlm.Episodes(3, autoreset=mode, info_reducers={name: reducer()})
    got = []
    start = 0
    while start < len(run):
        call = random.choice(["step", "collect", "rollout"])
        stop = start + (random.integers(1, 9) if call == "rollout" else 1)
        given = arguments(random, run[start:stop], call == "rollout", False, True, bool(rows))
        if call == "step":
            got += [rlm.flatten_tree(r["info"])[name] for r in episodes.step(**given).values()]
        elif record := episodes.collect(**given):
            got += rlm.flatten_tree(record["info"])[name].tolist()
        start = stop
    assert_same(got, list(reduced_by_numpy(run, mode, name, reducer)))
