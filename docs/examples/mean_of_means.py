"""Pool padded CartPole rollouts with the four small things alone, beside a mean of means.

Each worker plays its own share of the episodes. The last two columns agree however they are shared:

    python mean_of_means.py                        # 4 threads
    python mean_of_means.py --workers 7
    mpiexec -n 4 python -m mpi4py mean_of_means.py
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np

import rlmetrics as rlm

ITERATIONS = 4
EPISODES = 32
HORIZON = 200
PRINT_EVERY = 5000  # Steps of all workers together.


def play(episodes, iteration):
    """Return arrays of shape (episodes, HORIZON). Later episodes explore less, and last longer."""
    env = gym.make("CartPole-v1", max_episode_steps=HORIZON)
    reward = np.zeros((len(episodes), HORIZON))
    tilt = np.zeros_like(reward)
    mask = np.zeros_like(reward, dtype=bool)
    for row, episode in enumerate(episodes):
        seed = iteration * EPISODES + episode
        random = np.random.default_rng(seed)
        observation, _ = env.reset(seed=seed)
        for time in range(HORIZON):
            action = int(observation[2] + observation[3] > 0)
            if random.random() > episode / EPISODES:
                action = random.integers(2)
            observation, reward[row, time], terminated, truncated, _ = env.step(action)
            tilt[row, time] = abs(np.degrees(observation[2]))
            mask[row, time] = True
            if terminated or truncated:
                break
    reward_to_go = reward[:, ::-1].cumsum(axis=1)[:, ::-1]
    return {"reward_to_go": reward_to_go, "tilt": tilt, "mask": mask}


def by_numpy(batch):
    """The statistics of the episodes that one process has."""
    mask = batch["mask"]
    return {
        "reward_to_go_mean": batch["reward_to_go"][mask].mean(),
        "reward_to_go_std": batch["reward_to_go"][mask].std(ddof=1),
        "tilt": batch["tilt"][mask].mean(),
        "max_tilt": batch["tilt"][mask].max(),
        "median_length": np.median(mask.sum(axis=1)),
    }


def by_rlmetrics(batch, comm):
    """The number of steps and the same statistics, for the episodes of all ranks."""
    mask = batch["mask"]
    steps, mean, std = rlm.nanmoments(batch["reward_to_go"], comm, weight=mask)
    tower = {"tilt": batch["tilt"], "max_tilt": batch["tilt"]}
    tilts = rlm.reduce_towers([tower], weights=[mask], comm=comm)
    lengths = rlm.allgather_flat(mask.sum(axis=1), comm)
    moments = {"reward_to_go_mean": mean, "reward_to_go_std": std}
    return steps, {**moments, **tilts, "median_length": np.median(lengths)}


def print_table(step, each_rank, pooled, one_process):
    print(f"{f'step {step}':18}{'mean of ranks':>15}{'rlmetrics':>15}{'one process':>15}")
    for name, right in one_process.items():
        mean_of_ranks = np.mean([own[name] for own in each_rank])
        print(f"{name:18}{mean_of_ranks:15.4f}{pooled[name]:15.4f}{right:15.4f}")
    print()


def work(comm):
    # Four ranks get 1, 3, 5 and 7 sixteenths of the episodes. Of many ranks, some get none.
    first = EPISODES * comm.rank**2 // comm.size**2
    last = EPISODES * (comm.rank + 1) ** 2 // comm.size**2
    episodes = range(first, last)
    step = 0
    for iteration in range(ITERATIONS):
        batch = play(episodes, iteration)
        new_steps, pooled = by_rlmetrics(batch, comm)
        previous = step
        step += new_steps  # The same on every rank, so all of them take the branch below.
        if rlm.contains_multiple(previous, step, PRINT_EVERY, "(]"):
            each_rank = rlm.allgather_flat([by_numpy(batch)] if episodes else [], comm)
            if comm.rank == 0:
                print_table(step, each_rank, pooled, by_numpy(play(range(EPISODES), iteration)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4, help="threads, unless under mpiexec")
    args = parser.parse_args()
    if "PMI_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        from mpi4py import MPI

        work(MPI.COMM_WORLD)
    else:
        with ThreadPoolExecutor(args.workers) as pool:
            list(pool.map(work, rlm.ThreadComm.group(args.workers)))


if __name__ == "__main__":
    main()
