"""Track each term of a shaped reward through an asynchronous vector env."""

import argparse
from pathlib import Path

import gymnasium as gym

import rlmetrics as rlm

ENVS = 3


class Shaped(gym.Wrapper):
    """CartPole with a reward of several terms, which it reports in its info."""

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        position, _, angle, _ = observation.tolist()
        terms = {"alive": 1.0, "cost": {"tilt": -5 * abs(angle), "drift": -abs(position)}}
        info = {"terms": terms, "position": position, "fell": terminated, "debug": {"angle": angle}}
        reward = terms["alive"] + sum(terms["cost"].values())
        return observation, reward, terminated, truncated, info


def callback(step):
    print(f"callback at step {step}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--folder", type=Path, default="runs/reward_terms")
    args = parser.parse_args()
    envs = gym.make_vec("CartPole-v1", ENVS, "async", wrappers=[Shaped])
    envs.reset(seed=0)
    envs.action_space.seed(0)

    episodes = rlm.Episodes(ENVS, autoreset="next_step", ignore=["terms", "debug"])
    episode_log = rlm.CSV(args.folder / "episodes.csv")
    info_log = rlm.JSONL(args.folder / "info.jsonl")
    for sink in (episode_log, info_log):
        sink.rewind(-1)  # Sets aside the rows of an earlier run.
    metrics = rlm.Metrics({"/episode/**": rlm.Stats(ddof=1)})
    should_log = rlm.Every(2000)
    should_call = rlm.Every(2500)

    with rlm.Logger(metrics, [rlm.Console(total_steps=args.steps)], start=0) as logger:
        for step in range(ENVS, args.steps + ENVS, ENVS):
            _, _, terminated, truncated, infos = envs.step(envs.action_space.sample())
            # A step on which every env only resets has no terms.
            terms = infos.get("terms", {})
            for env, episode in episodes.step(terms, terminated, truncated, infos).items():
                info = episode.pop("info")
                info_log({"env": env, **info}, step)
                episode_log({"env": env, **episode}, step)
                metrics.add({"episode": {"return": episode["return"], **episode["terms"]}})
            if should_log(step) or step >= args.steps:
                logger.log(step)
            if should_call(step):
                callback(step)
    envs.close()


if __name__ == "__main__":
    main()
