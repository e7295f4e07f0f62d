"""The races of `Episodes` and `Normalizer`."""

import collections
import copy
import statistics

import gymnasium as gym
import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd

import rlmetrics as rlm
from tests.benchmarks.harness import Race

RANDOM = np.random.default_rng(0)


class Replay(gym.vector.VectorEnv):
    """A vector env that costs nothing, so that only the bookkeeping is timed."""

    def __init__(self, steps):
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.num_envs, self.steps = len(steps[0][0]), iter(steps)

    def reset(self, **options):
        return None, {}

    def step(self, actions):
        return None, *next(self.steps), {}


def episodes_race(envs):
    steps, ended = [], np.zeros(envs, bool)
    for _ in range(1000):
        reward = RANDOM.normal(size=envs) * ~ended
        ended = (RANDOM.random(envs) < 1 / 200) & ~ended
        steps.append((reward, ended, np.zeros(envs, bool)))

    def ours():
        env, episodes, returns = Replay(steps), rlm.Episodes(envs, autoreset="next_step"), []
        for _ in steps:
            for episode in episodes.step(*env.step(None)[1:4]).values():
                returns.append(episode["return"])
        return np.array(returns)

    def theirs():
        env = gym.wrappers.vector.RecordEpisodeStatistics(Replay(steps), buffer_length=None)
        env.reset()
        for _ in steps:
            env.step(None)
        return np.array(env.return_queue)

    work = f"`Episodes.step`, {envs:,} envs, 1,000 steps"
    return Race(work, "Gymnasium `RecordEpisodeStatistics`", ours, theirs)


def few_envs_race():
    rewards = RANDOM.normal(size=(1000, 8))
    steps = list(zip(rewards, RANDOM.random(rewards.shape) < 1 / 200))

    def among(num_envs):
        episodes = rlm.Episodes(num_envs, autoreset="next_step")
        return [episodes.step(*step, envs=np.arange(8)) for step in steps]

    work = "`Episodes.step` of 8 envs among 40,000, 1,000 steps"
    return Race(work, "the same among 8", lambda: among(40_000), lambda: among(8))


def collect_race(each_step, target):
    """Four rollouts of 128 steps of 4,096 envs. Each is followed by the means of 100 episodes."""
    shape = 4, 128, 4096
    rewards = RANDOM.normal(size=shape).astype(np.float32)
    rollouts = list(zip(rewards, RANDOM.random(shape) < 0.04, RANDOM.random(shape) < 0.01))

    def ours():
        episodes = rlm.Episodes(shape[-1], autoreset="same_step")
        metrics, means = rlm.Metrics({"episode/**": rlm.Window(100)}), []
        for rollout in rollouts:
            for arrays in zip(*rollout) if each_step else [rollout]:
                metrics.add({"episode": episodes.collect(*arrays)})
            result = metrics.reduce()["episode"]
            means.append([result["return"], result["length"]])
        return means

    def by_hand():
        returns, lengths, means = np.zeros(shape[-1]), np.zeros(shape[-1], np.int64), []
        last_returns, last_lengths = collections.deque(maxlen=100), collections.deque(maxlen=100)
        for rollout in rollouts:
            for reward, terminated, truncated in zip(*rollout):
                returns += reward
                lengths += 1
                (ended,) = (terminated | truncated).nonzero()
                last_returns.extend(returns[ended].tolist())
                last_lengths.extend(lengths[ended].tolist())
                returns[ended] = 0
                lengths[ended] = 0
            means.append([statistics.fmean(last_returns), statistics.fmean(last_lengths)])
        return means

    call = "each step" if each_step else "a rollout of 128 steps"
    work = f"`Episodes.collect` on {call}, add and reduce: 4,096 envs, 5% end on a step, 512 steps"
    return Race(work, "a hand-written numpy loop with two deques", ours, by_hand, target=target)


def normalizer_race(envs, sync_every=None, copied=False):
    batches = RANDOM.normal(size=(200, envs, 17)).astype(np.float32)

    def ours():
        normalizer = rlm.Normalizer(17)
        for step, batch in enumerate(batches):
            normalizer.update(batch)
            if copied and step == 0:
                normalizer = copy.deepcopy(normalizer)
            scaled = normalizer(batch)
            if sync_every and step % sync_every == 0:
                normalizer.sync()
        return scaled

    def theirs():
        running = RunningMeanStd(shape=(17,))
        for batch in batches:
            running.update(batch)
            scaled = np.clip((batch - running.mean) / np.sqrt(running.var + 1e-8), -10, 10)
            scaled = scaled.astype(np.float32)
        return scaled

    work = f"`Normalizer` update and call, {envs:,} envs of 17 features, 200 steps"
    work += f", with a `sync` every {sync_every}" if sync_every else ""
    work += ", in a copy" if copied else ""
    peer, target = "Stable-Baselines3 `RunningMeanStd`", "" if sync_every else "1 / 2"
    return Race(work, peer, ours, theirs, tolerance=1e-4, target=target)


def training():
    yield from map(episodes_race, (8, 4096))
    yield few_envs_race()
    yield collect_race(each_step=True, target="0.25 / 1")
    yield collect_race(each_step=False, target="0.6 / 2")
    yield from map(normalizer_race, (8, 4096))
    yield normalizer_race(8, sync_every=128)
    yield normalizer_race(8, copied=True)
