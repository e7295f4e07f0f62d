"""Augmented Random Search on CartPole, in numpy.

Each iteration tries random changes to a linear policy, and moves it towards the best of them.
All three learn the same policy:

    python ars.py                         # 4 threads
    mpiexec -n 4 python -m mpi4py ars.py
    python ars.py --ray                   # 4 Ray actors
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np

import rlmetrics as rlm

DIRECTIONS = 10  # The random changes that an iteration tries.
BEST = 4  # How many of them it learns from.
EVALUATIONS = 10
NOISE = 0.5
STEP_SIZE = 0.1
FEATURES = 4
RULES = {"return": rlm.Stats(), "steps": rlm.Lifetime()}


def direction(iteration, index):
    return np.random.default_rng([iteration, index]).normal(size=FEATURES)


def best_directions(scores, keep):
    """The indices of the `keep` highest scores. The earlier wins a tie, and NaN never counts."""
    order = np.argsort(-np.asarray(scores), kind="stable")
    is_nan = np.isnan(scores)[order]
    return order[~is_nan][:keep]


def improvement(returns, iteration):
    """The step to take, given the return of each direction when added and when subtracted."""
    returns = np.array(returns)
    best = best_directions(returns.max(axis=1), BEST)
    scaled = rlm.standardize(returns[best])  # Equal returns give zeros, and so no step.
    steps = [(plus - minus) * direction(iteration, i) for i, (plus, minus) in zip(best, scaled)]
    return STEP_SIZE * sum(steps, np.zeros(FEATURES)) / max(len(best), 1)


class Worker:
    """Plays one rank's share of each iteration."""

    def __init__(self, rank, size, comm=None):
        self.rank = rank
        self.size = size
        self.env = gym.make("CartPole-v1")
        self.metrics = rlm.Metrics(RULES, comm=comm)
        self.filter = rlm.Normalizer(FEATURES, comm=comm)

    def share(self, total):
        counts = rlm.split_evenly(total, self.size)
        return range(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))

    def play(self, weights, seed):
        """One episode. The larger the weights, the less the actions are left to chance."""
        observation, _ = self.env.reset(seed=seed)
        chance = np.random.default_rng([seed, 1])
        total = 0.0
        seen = []
        done = False
        while not done:
            seen.append(observation)
            action = int(weights @ self.filter(observation) > chance.logistic())
            observation, reward, terminated, truncated, _ = self.env.step(action)
            total += reward
            done = terminated or truncated
        return total, seen

    def iterate(self, weights, iteration):
        for seed in self.share(EVALUATIONS):  # What evaluation sees never reaches the filter.
            total, _ = self.play(weights, seed)
            self.metrics.add({"eval": {"return": total}})
        returns = []
        seen = []
        for index in self.share(DIRECTIONS):
            seed = 1000 * (iteration + 1) + index
            noise = NOISE * direction(iteration, index)
            plus, seen_plus = self.play(weights + noise, seed)
            minus, seen_minus = self.play(weights - noise, seed)
            returns.append((plus, minus))
            seen += seen_plus + seen_minus
        # Updated after the episodes, so that the policy does not depend on who played which.
        self.filter.update(np.reshape(seen, (-1, FEATURES)))
        self.metrics.add({"train": {"return": returns, "steps": len(seen)}})
        return returns

    def iterate_as_actor(self, weights, iteration, moments):
        self.filter.adopt(moments)
        return self.iterate(weights, iteration), self.metrics.drain(), self.filter.drain()


def train(metrics, iterate, args):
    weights = np.zeros(FEATURES)
    iteration = 0
    step = 0
    sinks = [rlm.Console(total_steps=args.steps), rlm.CSV(args.folder / "progress.csv")]
    with rlm.Logger(metrics, sinks, start=0) as logger:
        logger.rewind(-1)  # Sets aside the rows of an earlier run.
        while step < args.steps:
            weights += improvement(iterate(weights, iteration), iteration)
            step = metrics.peek()["train"]["steps"]  # Of all workers, since the start.
            logger.log(step)
            iteration += 1


def train_on_ranks(comm, args):
    worker = Worker(comm.rank, comm.size, comm)

    def iterate(weights, iteration):
        returns = worker.iterate(weights, iteration)
        worker.filter.sync()
        return rlm.allgather_flat(returns, comm)

    train(worker.metrics, iterate, args)


def train_on_actors(ray, args):
    remote_worker = ray.remote(num_cpus=0)(Worker)
    actors = [remote_worker.remote(rank, args.workers) for rank in range(args.workers)]
    metrics = rlm.Metrics(RULES)
    shared_filter = rlm.Normalizer(FEATURES)

    def iterate(weights, iteration):
        moments = shared_filter.moments
        calls = [actor.iterate_as_actor.remote(weights, iteration, moments) for actor in actors]
        returns, drained_metrics, drained_filters = zip(*ray.get(calls))
        metrics.merge(*drained_metrics)
        shared_filter.merge(*drained_filters)
        return rlm.flatten_lists(returns)

    train(metrics, iterate, args)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4, help="threads or actors")
    parser.add_argument("--steps", type=int, default=60_000, help="env steps to train for")
    parser.add_argument("--folder", type=Path, default="runs/ars")
    parser.add_argument("--ray", action="store_true")
    args = parser.parse_args()
    if args.ray:
        from local_ray import local_ray

        with local_ray() as ray:
            train_on_actors(ray, args)
    elif "PMI_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        from mpi4py import MPI

        train_on_ranks(MPI.COMM_WORLD, args)
    else:
        comms = rlm.ThreadComm.group(args.workers)
        with ThreadPoolExecutor(args.workers) as pool:
            list(pool.map(lambda comm: train_on_ranks(comm, args), comms))


if __name__ == "__main__":
    main()
