import collections

import numpy as np
import pytest

import rlmetrics as rlm
from tests.recipes.page import recipe
from tests.support import need


def concatenated(metrics):
    return {name: array.tolist() for name, array in rlm.flatten_tree(metrics.reduce()).items()}


def test_an_agent_is_not_scored_for_the_games_that_it_missed():
    class Guest(need("pettingzoo").ParallelEnv):
        """Games of 4 steps. A guest plays the first 2 steps of the second game."""

        possible_agents, game = ("guest", "host"), 0

        def reset(self, seed=None, options=None):
            self.game, self.time = self.game + 1, 0
            self.agents = ["host", "guest"] if self.game == 2 else ["host"]
            return dict.fromkeys(self.agents, 0), {}

        def step(self, actions):
            self.time += 1
            rewards = {agent: 5 if agent == "guest" else 1 for agent in self.agents}
            left = {agent: self.time == (2 if agent == "guest" else 4) for agent in self.agents}
            self.agents = [agent for agent in self.agents if not left[agent]]
            return dict.fromkeys(rewards, 0), rewards, left, dict.fromkeys(rewards, False), {}

    metrics = rlm.Metrics()
    recipe("PettingZoo", env=Guest(), games=3, act=dict, metrics=metrics)
    result = metrics.reduce()
    assert result["agents"]["guest"] == {"return": 10, "length": 2, "truncated": 0}
    assert result["agents"]["host"] == {"return": 4, "length": 4, "truncated": 0}
    assert result["team"]["return"] == pytest.approx(22 / 3)


def test_pettingzoos_agents_that_come_and_go():
    games = []

    class Recorded(need("pettingzoo.test.example_envs.generated_agents_parallel_v0").parallel_env):
        possible_agents = tuple(f"type{kind}_{n}" for kind in range(12) for n in range(30))

        def reset(self):
            games.append(collections.defaultdict(list))
            return super().reset(seed=len(games))

        def step(self, actions):
            self.num_steps += 1  # It does not count them itself, and so would never end.
            outcome = super().step(actions)
            for agent, reward in outcome[1].items():
                games[-1][agent].append((reward, outcome[3][agent]))
            return outcome

    metrics, wanted = rlm.Metrics({"*": rlm.Concat()}), collections.defaultdict(list)
    recipe("PettingZoo", env=Recorded(), games=3, act=dict, metrics=metrics)
    for game in games:
        wanted["team/return"].append(sum(reward for steps in game.values() for reward, _ in steps))
        for agent, steps in game.items():
            wanted[f"agents/{agent}/return"].append(sum(reward for reward, _ in steps))
            wanted[f"agents/{agent}/length"].append(len(steps))
            wanted[f"agents/{agent}/truncated"].append(steps[-1][1])
    assert {len(values) for values in wanted.values()} == {1, 2, 3}
    assert concatenated(metrics) == wanted


def async_pool():
    return need("envpool").make_gymnasium(
        "CartPole-v1", num_envs=4, batch_size=2, num_threads=2, seed=0
    )


def push_left(observations):
    return np.zeros(len(observations), np.int32)


@pytest.mark.slow
def test_an_async_pool_gives_its_own_lengths():
    pool, metrics, wanted = async_pool(), rlm.Metrics({"*": rlm.Concat()}), []

    class Watched:
        config, async_reset, send = pool.config, pool.async_reset, pool.send

        def recv(self):
            _, _, terminated, truncated, info = outcome = pool.recv()
            ended = terminated | truncated
            wanted.extend(
                n for _, n in sorted(zip(info["env_id"][ended], info["elapsed_step"][ended]))
            )
            return outcome

    recipe("EnvPool", pool=Watched(), batches=400, act=push_left, metrics=metrics)
    result = concatenated(metrics)
    assert result["episode/length"] == result["episode/return"] == wanted
    assert {9, 10} <= set(wanted) <= {8, 9, 10, 11}


def test_torchrls_batches_give_episodes_in_order_of_time():
    torch = need("torch")
    random = np.random.default_rng(0)
    reward = random.integers(9, size=(3, 12, 1)).astype(np.float32)
    terminated, truncated = random.random((2, 3, 12, 1)) < 0.2
    fields = {"reward": reward, "terminated": terminated, "truncated": truncated}
    outcomes = {name: torch.tensor(array) for name, array in fields.items()}
    run = need("tensordict").TensorDict({"next": outcomes}, batch_size=[3, 12])

    metrics = rlm.Metrics({"*": rlm.Concat()})
    # Batches of 3 envs by 3 steps, whose shape does not tell which axis is time.
    recipe("TorchRL", collector=run.split(3, dim=1), num_envs=3, metrics=metrics)

    wanted = []
    starts = [0, 0, 0]
    for time, env in np.argwhere((terminated | truncated)[..., 0].T):
        wanted.append(reward[env, starts[env] : time + 1].sum())
        starts[env] = time + 1
    assert len(wanted) > 6
    assert concatenated(metrics)["episode/return"] == wanted
