"""The Stable-Baselines3 callback, against the numbers of the model's own writers."""

import sys

import numpy as np
import pytest

import rlmetrics as rlm
from tests.recipes.page import logged
from tests.support import ROOT, need, needs_process_groups, run
from tests.support.logs import read_csv

gym = need("gymnasium")
torch = need("torch")
sb3 = need("stable_baselines3")
atari = need("stable_baselines3.common.atari_wrappers")
callbacks = need("stable_baselines3.common.callbacks")
sb3_logger = need("stable_baselines3.common.logger")
vec_env = need("stable_baselines3.common.vec_env")
make_vec_env = need("stable_baselines3.common.env_util").make_vec_env

Log = need("docs.examples.sb3_callback").Log

pytestmark = pytest.mark.slow

OPTIONS = {
    "A2C": {"n_steps": 1},
    "DQN": {"buffer_size": 100},
    "PPO": {"n_steps": 16, "n_epochs": 1},
    "SAC": {"buffer_size": 100, "batch_size": 8, "learning_starts": 8, "train_freq": 8},
}
ppo_and_sac = pytest.mark.parametrize("algorithm", ["PPO", "SAC"])


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads make a small network several times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def pendulums(count=4):
    return make_vec_env("Pendulum-v1", count, seed=0, env_kwargs={"max_episode_steps": 5})


def small_model(algorithm, envs, **options):
    small = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
    return getattr(sb3, algorithm)("MlpPolicy", envs, **small, **OPTIONS[algorithm], **options)


def log_to_csv():
    return Log([rlm.CSV("run/progress.csv")])


def assert_episodes_are_the_models(rows):
    assert len(rows) > 1
    for row in rows:
        assert row["step"] == row["time/total_timesteps"]
        assert row["episode/return"] == pytest.approx(row["rollout/ep_rew_mean"])
        assert row["episode/length"] == pytest.approx(row["rollout/ep_len_mean"])


@pytest.mark.parametrize(("algorithm", "window"), [("A2C", 100), ("DQN", 10)])
def test_the_window_is_the_models(algorithm, window, tmp_path):
    envs = make_vec_env("CartPole-v1", 32, seed=0)
    model = small_model(algorithm, envs, stats_window_size=window)
    model.learn(4900, log_to_csv(), log_interval=30)
    rows = logged(tmp_path)
    assert len(model.ep_info_buffer) == window
    assert_episodes_are_the_models(rows)
    assert "train/learning_rate" in rows[-1]
    model.save("model")
    assert getattr(sb3, algorithm).load("model").num_timesteps == model.num_timesteps


@ppo_and_sac
def test_beside_eval_callback_each_row_has_what_the_models_own_csv_has(algorithm, tmp_path):
    model = small_model(algorithm, pendulums())
    model.set_logger(sb3_logger.configure("own", ["csv"]))
    evaluate = callbacks.EvalCallback(pendulums(1), n_eval_episodes=2, eval_freq=80, verbose=0)
    model.learn(640, [log_to_csv(), evaluate])
    model.logger.close()

    rows = logged(tmp_path)
    own_rows = logged(tmp_path, "own/progress.csv")
    for row, own_row in zip(rows, own_rows, strict=True):
        assert {key: row[key] for key in own_row} == pytest.approx(own_row)
    assert [row["step"] for row in rows if "eval/mean_reward" in row] == [320, 640]
    training_rows = [row for row in rows if "eval/mean_reward" not in row]
    assert_episodes_are_the_models(training_rows)
    assert all(row["time/steps_per_second"] > 0 for row in training_rows)


class RecordMedia(callbacks.BaseCallback):
    """Records as Stable-Baselines3's guide to TensorBoard does."""

    def __init__(self, exclude=("stdout", "log", "json", "csv")):
        super().__init__()
        self.exclude = exclude

    def _on_training_start(self):
        self.logger.record("hparams", sb3_logger.HParam({"seed": 0}, {"loss": 0}), self.exclude)
        self.logger.dump(0)

    def _on_step(self):
        self.logger.record("video", sb3_logger.Video(torch.zeros(1, 2, 3, 4, 4), 1), self.exclude)
        return True


class KeptKeys(sb3_logger.KVWriter):
    def __init__(self):
        self.keys = set()

    def write(self, values, excluded, step=0):
        self.keys.update(values)


def test_videos_and_hparams_reach_the_models_writers_only(tmp_path):
    model = small_model("PPO", pendulums())
    own_writer = KeptKeys()
    model.set_logger(sb3_logger.Logger(None, [own_writer]))
    model.learn(128, [log_to_csv(), RecordMedia()])
    rows = logged(tmp_path)
    assert_episodes_are_the_models(rows)
    assert {"hparams", "video"} <= own_writer.keys
    assert {"hparams", "video"}.isdisjoint(rows[-1])


def test_a_video_that_does_not_exclude_csv_does_not_stop_the_log(tmp_path):
    small_model("PPO", pendulums()).learn(128, [log_to_csv(), RecordMedia(exclude="stdout")])
    rows = read_csv(tmp_path / "run/progress.csv")
    assert [(row["step"], row["episode/length"]) for row in rows[1:]] == [
        ("64", "5.0"),
        ("128", "5.0"),
    ]


@ppo_and_sac
def test_tensorboard_log_stays_on(algorithm, tmp_path):
    accumulator = need("tensorboard.backend.event_processing.event_accumulator")
    model = small_model(algorithm, pendulums(), tensorboard_log="board")
    model.learn(128, log_to_csv())
    model.logger.close()
    events = accumulator.EventAccumulator(f"board/{algorithm}_1").Reload()
    points = {point.step: point.value for point in events.Scalars("rollout/ep_rew_mean")}
    assert points == pytest.approx({row["step"]: row["episode/return"] for row in logged(tmp_path)})


@ppo_and_sac
def test_returns_are_unscaled_behind_vec_normalize(algorithm, tmp_path):
    small_model(algorithm, vec_env.VecNormalize(pendulums())).learn(128, log_to_csv())
    assert_episodes_are_the_models(logged(tmp_path))


@ppo_and_sac
@pytest.mark.parametrize("step", [192, 168], ids=["end of a rollout", "middle"])
def test_a_resume_goes_on_from_its_checkpoint(algorithm, step, tmp_path):
    checkpoints = callbacks.CheckpointCallback(step // 4, "run")
    small_model(algorithm, pendulums()).learn(320, [log_to_csv(), checkpoints])
    kept = [row for row in logged(tmp_path) if row["step"] <= step]
    model = getattr(sb3, algorithm).load(f"run/rl_model_{step}_steps", pendulums(), device="cpu")
    model.learn(128, log_to_csv(), reset_num_timesteps=False)

    rows = logged(tmp_path)
    steps = [row["step"] for row in rows]
    assert rows[: len(kept)] == kept
    assert steps == sorted(set(steps))
    assert_episodes_are_the_models(rows)
    first = rows[len(kept)]
    steps_taken = first["time/steps_per_second"] * first["time/interval"]
    assert steps_taken == pytest.approx(first["step"] - step)


def test_one_callback_serves_several_calls_of_learn(tmp_path):
    model = small_model("PPO", pendulums())
    model.set_logger(sb3_logger.Logger(None, []))  # Unlike the default one, it outlasts `learn`.
    log = log_to_csv()
    for _ in range(3):
        model.learn(64, log, reset_num_timesteps=False)
    rows = logged(tmp_path)
    assert [row["step"] for row in rows] == [64, 128, 192]
    assert_episodes_are_the_models(rows)


def test_a_metric_of_the_users_own_covers_its_interval(tmp_path):
    class LogSteps(Log):
        def _on_step(self):
            self.metrics.add({"calls": self.n_calls})
            return True

    log = LogSteps([rlm.CSV("run/progress.csv")], {"calls": rlm.Min()})
    small_model("PPO", pendulums()).learn(128, log)
    assert [row["calls"] for row in logged(tmp_path)] == [1, 17]


class CtrlC(callbacks.BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 160:
            raise KeyboardInterrupt
        return True


@pytest.mark.parametrize("reused", ["callback", "model", "logger"])
def test_learning_on_after_ctrl_c_gives_one_row_for_each_step(reused, tmp_path):
    own_logger = sb3_logger.configure("own", ["csv"])
    model = small_model("PPO", pendulums())
    model.set_logger(own_logger)
    log = log_to_csv()
    with pytest.raises(KeyboardInterrupt):
        model.learn(320, [log, CtrlC()])
    if reused == "logger":
        model.save("model")
        model = sb3.PPO.load("model", pendulums(), device="cpu")
        model.set_logger(own_logger)
    model.learn(128, log if reused == "callback" else log_to_csv(), reset_num_timesteps=False)
    own_logger.close()
    rows = logged(tmp_path)
    assert [row["step"] for row in rows] == [64, 128, 224, 288]
    assert_episodes_are_the_models(rows)


def test_the_models_logger_closes_after_ctrl_c(tmp_path):
    model = small_model("PPO", pendulums())
    with pytest.raises(KeyboardInterrupt):
        model.learn(320, [log_to_csv(), CtrlC()])
    model.logger.close()
    assert [row["step"] for row in logged(tmp_path)] == [64, 128]


def test_a_second_run_in_one_folder_sets_the_first_aside(tmp_path):
    for steps in (192, 128):
        small_model("PPO", pendulums()).learn(steps, log_to_csv())
    assert [row["step"] for row in logged(tmp_path)] == [64, 128]


@needs_process_groups
def test_the_script_resumes(tmp_path):
    script = ROOT / "docs/examples" / "sb3_callback.py"
    for _ in range(2):
        run(sys.executable, script, "--steps", 1024, "--folder", tmp_path)
    rows = logged(tmp_path, "progress.csv")
    assert [row["step"] for row in rows] == [1024, 2048]
    for row in rows:
        assert row["time/steps_per_second"] > 0
        assert row["episode/return/p10"] < row["rollout/ep_rew_mean"] < row["episode/return/p90"]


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


def last_row_of(make_game, steps):
    """Play behind the wrappers that clip rewards and end an episode at each lost life."""
    envs = make_vec_env(
        make_game, 2, 0, wrapper_class=lambda env: atari.ClipRewardEnv(atari.EpisodicLifeEnv(env))
    )
    rows = []
    model = small_model("DQN", envs, learning_starts=steps)
    model.learn(steps, Log([lambda row, step: rows.append(row)]), log_interval=1)
    return rows[-1]


def test_a_lost_life_does_not_end_the_game():
    assert last_row_of(FourLives, 70)["episode/return"] == 60


def test_the_scores_of_a_real_game():
    gym.register_envs(need("ale_py"))
    scores = []
    row = last_row_of(
        lambda: Scores(gym.make("ALE/SpaceInvaders-v5", obs_type="ram"), scores), 2000
    )
    assert row["episode/return"] == pytest.approx(np.mean(scores))
    assert np.min(scores) >= 5
