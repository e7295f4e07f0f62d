"""Log where the workers' time goes, and the cost that an episode runs up over its steps.

The last worker has the most envs, so the others wait for it.

    python time_and_cost.py                        # 3 threads
    mpiexec -n 3 python -m mpi4py time_and_cost.py
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym

import rlmetrics as rlm

WORKERS = 3
ITERATIONS = 3
HORIZON = 200
SAFE_ANGLE = 0.1
# Each worker's timings are summed first. A plain mean would be the time of one call.
SECONDS = {"mean": rlm.PerWorker(), "slowest": rlm.PerWorker(across=rlm.Max())}
RULES = {"/seconds/*": SECONDS, "/episode/info/cost": rlm.Stats()}


class Costly(gym.Wrapper):
    """CartPole, where each step with the pole far from upright costs 1."""

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {"cost": float(abs(observation[2]) > SAFE_ANGLE)}
        return observation, reward, terminated, truncated, info


def work(comm, folder):
    envs = gym.make_vec("CartPole-v1", 2 + 3 * comm.rank, "sync", wrappers=[Costly])
    envs.reset(seed=1000 * comm.rank)
    envs.action_space.seed(comm.rank)
    step = 0

    metrics = rlm.Metrics(RULES, comm=comm)
    # Without the reducer, a record would have the cost of the episode's last step.
    episodes = rlm.Episodes(envs.num_envs, autoreset="next_step", info_reducers={"cost": rlm.Sum()})
    with rlm.Logger(metrics, [rlm.Console(), rlm.CSV(folder / "progress.csv")], start=0) as logger:
        logger.rewind(-1)  # Sets aside the rows of an earlier run.
        for _ in range(ITERATIONS):
            for _ in range(HORIZON):
                with metrics.timer("seconds/act"):
                    action = envs.action_space.sample()
                with metrics.timer("seconds/env"):
                    _, reward, terminated, truncated, infos = envs.step(action)
                metrics.add({"episode": episodes.collect(reward, terminated, truncated, infos)})
            with metrics.timer("seconds/wait"):  # As a trainer would, for the others' gradients.
                step += sum(comm.allgather(HORIZON * envs.num_envs))
            logger.log(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default="runs/time_and_cost")
    args = parser.parse_args()
    if "PMI_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        from mpi4py import MPI

        work(MPI.COMM_WORLD, args.folder)
    else:
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(lambda comm: work(comm, args.folder), rlm.ThreadComm.group(WORKERS)))


if __name__ == "__main__":
    main()
