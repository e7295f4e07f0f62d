"""A Stable-Baselines3 callback that makes a row of each of the model's logs.

Pass `callback=Log(sinks)` to `learn`, alone or in a list. The model's own writers, such as that of
`tensorboard_log=`, go on as before. The script trains PPO on CartPole, and resumes if run again.
"""

import argparse
from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter

import rlmetrics as rlm


class Log(BaseCallback, KVWriter):
    """Each `learn` sets aside the rows beyond the step that it starts from.

    To resume, pass `reset_num_timesteps=False`. To log more, add to `self.metrics` in `_on_step`.
    A model's file holds no metrics, so a `Lifetime` or a `Window` covers one `learn`.
    """

    def __init__(self, sinks, rules=None):
        super().__init__()
        self.sinks = sinks
        self.rules = rules

    def _on_training_start(self):
        step = self.num_timesteps
        self.metrics = rlm.Metrics(self.rules, comm=rlm.LocalComm())
        self.rows = rlm.Logger(self.metrics, self.sinks, start=step, derive=lambda _: self.recorded)
        self.rows.rewind(step or -1)
        # Ctrl-C skips `_on_training_end`, and so leaves a Log behind.
        others = [writer for writer in self.logger.output_formats if not isinstance(writer, Log)]
        self.logger.output_formats = [*others, self]

    def _on_step(self):
        return True

    def write(self, values, excluded, step=0):
        # Videos, images, figures and hyperparameters should exclude "csv".
        self.recorded = {key: values[key] for key in values if "csv" not in excluded[key]}
        if "time/fps" in values:  # The model's regular log.
            for episode in self.model.ep_info_buffer:  # The newest `stats_window_size`.
                self.metrics.add({"episode": {"return": episode["r"], "length": episode["l"]}})
            self.rows.log(step)
        elif self.recorded:  # That of another callback, such as `EvalCallback`.
            self.rows.write(self.recorded, step)

    def close(self):
        self.rows.close()

    def _on_training_end(self):
        self.logger.output_formats.remove(self)
        self.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_480, help="further env steps")
    parser.add_argument("--folder", type=Path, default="runs/sb3")
    args = parser.parse_args()
    envs = make_vec_env("CartPole-v1", 4)
    saved = args.folder / "model.zip"
    model = PPO.load(saved, envs) if saved.exists() else PPO("MlpPolicy", envs, n_steps=256)

    sinks = [rlm.Console(), rlm.CSV(args.folder / "progress.csv")]
    log = Log(sinks, {"/episode/return": rlm.Quantiles(0.1, 0.5, 0.9)})
    model.learn(args.steps, log, reset_num_timesteps=False)
    model.save(saved)


if __name__ == "__main__":
    main()
