import numpy as np
import pytest

import rlmetrics as rlm
from tests.recipes.page import logged, recipe
from tests.support import need

gym, sb3 = need("gymnasium"), need("stable_baselines3")
atari = need("stable_baselines3.common.atari_wrappers")
make_vec_env = need("stable_baselines3.common.env_util").make_vec_env

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads make a small network several times slower."""
    torch = need("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("algorithm", "options"), [("A2C", {"n_steps": 3}), ("DQN", {"buffer_size": 100})]
)
def test_the_window_equals_ep_rew_mean(algorithm, options, tmp_path):
    envs = make_vec_env("CartPole-v1", 8, seed=0)
    model = getattr(sb3, algorithm)("MlpPolicy", envs, **options, **SMALL)
    recipe("Stable-Baselines3", model=model, total_steps=4900)
    rows = logged(tmp_path)
    assert len(rows) > 1
    assert len(model.ep_info_buffer) == 100
    for row in rows:
        assert row["step"] == row["time/total_timesteps"]
        assert row["episode/return"] == pytest.approx(row["rollout/ep_rew_mean"])
        assert row["episode/length"] == pytest.approx(row["rollout/ep_len_mean"])
    assert "train/learning_rate" in rows[-1]
    model.save("model")
    assert getattr(sb3, algorithm).load("model").num_timesteps == model.num_timesteps


class FourLives(gym.Env):
    """Each life lasts 5 steps, and the last 3 of them score 5 points."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    ale = property(lambda self: self)

    def lives(self):
        return 4 - self.time // 5

    def reset(self, **options):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, 5.0 * (self.time % 5 in (3, 4, 0)), not self.lives(), False, {}


class Scores(gym.Wrapper):
    def __init__(self, env, scores):
        super().__init__(env)
        self.scores, self.score = scores, 0.0

    def step(self, action):
        _, reward, terminated, truncated, _ = outcome = super().step(action)
        self.score += reward
        if terminated or truncated:
            self.scores.append(self.score)
            self.score = 0.0
        return outcome


def scores_by_the_recipe(make_game, steps):
    envs = make_vec_env(
        make_game, 2, 0, wrapper_class=lambda env: atari.ClipRewardEnv(atari.EpisodicLifeEnv(env))
    )
    metrics = rlm.Metrics({"return": rlm.Concat()})
    on_step = recipe("Atari game scores", metrics=metrics)["on_step"]
    sb3.DQN("MlpPolicy", envs, buffer_size=10, learning_starts=steps, **SMALL).learn(steps, on_step)
    return metrics.reduce()["episode"]["return"].tolist()


def test_a_lost_life_does_not_end_the_game():
    assert scores_by_the_recipe(FourLives, 70) == [60] * 4


def test_the_scores_of_a_real_game():
    gym.register_envs(need("ale_py"))
    wanted = []
    got = scores_by_the_recipe(
        lambda: Scores(gym.make("ALE/SpaceInvaders-v5", obs_type="ram"), wanted), 2000
    )
    assert got == wanted
    assert np.min(got) >= 5
