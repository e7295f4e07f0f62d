"""Augmented Random Search on CartPole, in numpy.

Each iteration tries random changes to a linear policy, and moves it towards the best of them.
All three learn the same policy:

    python ars.py                         # 4 threads
    mpiexec -n 4 python -m mpi4py ars.py
    python ars.py --ray                   # 4 Ray actors
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np

import rlmetrics as rlm

DIRECTIONS, BEST, EVALUATIONS, NOISE, STEP_SIZE, FEATURES = 10, 4, 10, 0.5, 0.1, 4
RULES = {"return": rlm.Stats(), "steps": rlm.Lifetime()}


def direction(iteration, index):
    return np.random.default_rng([iteration, index]).normal(size=FEATURES)


def best_directions(scores, keep):
    """The indices of the `keep` highest scores. The earlier wins a tie, and NaN never counts."""
    order = np.argsort(-np.asarray(scores), kind="stable")
    return order[~np.isnan(scores)[order]][:keep]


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
        self.rank, self.size = rank, size
        self.env = gym.make("CartPole-v1")
        self.metrics = rlm.Metrics(RULES, comm=comm)
        self.filter = rlm.Normalizer(FEATURES, comm=comm)

    def share(self, total):
        counts = rlm.split_evenly(total, self.size)
        return range(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))

    def play(self, weights, seed):
        """One episode. The larger the weights, the less the actions are left to chance."""
        (observation, _), chance = self.env.reset(seed=seed), np.random.default_rng([seed, 1])
        total, seen, done = 0.0, [], False
        while not done:
            seen.append(observation)
            action = int(weights @ self.filter(observation) > chance.logistic())
            observation, reward, terminated, truncated, _ = self.env.step(action)
            total, done = total + reward, terminated or truncated
        return total, seen

    def iterate(self, weights, iteration):
        for seed in self.share(EVALUATIONS):  # What evaluation sees never reaches the filter.
            self.metrics.add({"eval": {"return": self.play(weights, seed)[0]}})
        returns, seen = [], []
        for index in self.share(DIRECTIONS):
            seed, noise = 1000 * (iteration + 1) + index, NOISE * direction(iteration, index)
            (plus, seen_plus), (minus, seen_minus) = (
                self.play(weights + n, seed) for n in (noise, -noise)
            )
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
    weights, iteration, step = np.zeros(FEATURES), 0, 0
    sinks = [rlm.Console(total_steps=args.steps), rlm.CSV(args.folder / "progress.csv")]
    with rlm.Logger(metrics, sinks) as logger:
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
    actors = [ray.remote(num_cpus=0)(Worker).remote(r, args.workers) for r in range(args.workers)]
    metrics, shared_filter = rlm.Metrics(RULES), rlm.Normalizer(FEATURES)

    def iterate(weights, iteration):
        calls = [
            a.iterate_as_actor.remote(weights, iteration, shared_filter.moments) for a in actors
        ]
        returns, drained_metrics, drained_filters = zip(*ray.get(calls))
        metrics.merge(*drained_metrics)
        shared_filter.merge(*drained_filters)
        return rlm.flatten_lists(returns)

    train(metrics, iterate, args)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4, help="threads or actors")
    parser.add_argument("--steps", type=int, default=60_000, help="env steps to train for")
    parser.add_argument("--folder", type=Path, default=time.strftime("runs/ars-%Y%m%d-%H%M%S"))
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
        with ThreadPoolExecutor(args.workers) as pool:
            list(
                pool.map(
                    lambda comm: train_on_ranks(comm, args), rlm.ThreadComm.group(args.workers)
                )
            )


if __name__ == "__main__":
    main()
