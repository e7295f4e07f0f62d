"""Share CartPole episodes unevenly among workers, and print their pooled statistics.

All three print the same numbers:

    python rollouts.py                        # 4 threads
    python rollouts.py --workers 1
    mpiexec -n 4 python -m mpi4py rollouts.py
"""

import argparse
import math
import os
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym

import rlmetrics as rlm

RULES = {"return": rlm.Stats(ddof=1), "length": rlm.Quantiles(0.5, 0.9), "steps": rlm.Sum()}


def work(comm, episodes):
    metrics = rlm.Metrics(RULES, comm=comm)
    env = gym.make("CartPole-v1")
    # Four ranks get 1, 3, 5 and 7 sixteenths of the episodes.
    first = episodes * comm.rank**2 // comm.size**2
    last = episodes * (comm.rank + 1) ** 2 // comm.size**2
    for seed in range(first, last):
        env.reset(seed=seed)
        env.action_space.seed(seed)
        total = 0.0
        length = 0
        done = False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total += reward
            length += 1
            done = terminated or truncated
            tilt = abs(math.degrees(observation[2]))
            metrics.add({"steps": 1, "pole": {"tilt": tilt, "max_tilt": tilt}})
        metrics.add({"episode": {"return": total, "length": length}})

    results = metrics.reduce()
    if comm.rank == 0:
        for name, value in rlm.flatten_tree(results).items():
            print(f"{name:22}{value:.10g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4, help="threads, unless under mpiexec")
    parser.add_argument("--episodes", type=int, default=200)
    args = parser.parse_args()
    if "PMI_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        from mpi4py import MPI

        work(MPI.COMM_WORLD, args.episodes)
    else:
        comms = rlm.ThreadComm.group(args.workers)
        with ThreadPoolExecutor(args.workers) as pool:
            list(pool.map(lambda comm: work(comm, args.episodes), comms))


if __name__ == "__main__":
    main()
