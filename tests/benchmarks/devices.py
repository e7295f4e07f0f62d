"""The races with arrays that a device computes in the background. Each uses a GPU if it has one."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import torch
from stable_baselines3.common import logger as sb3_logger

import rlmetrics as rlm
from tests.benchmarks.harness import Race

KEYS = [f"key_{index}" for index in range(20)]


def scalars_race(work, make, target=""):
    """JAX keeps the value of an array that was read, so each round gets new ones, untimed."""
    trees = []

    def prepare():
        trees[:] = [make(index) for index in range(200)]

    def ours():
        metrics = rlm.Metrics()
        for tree in trees:
            metrics.add(tree)
        return metrics.reduce()

    def theirs():
        logger = sb3_logger.Logger(None, [])
        for tree in trees:
            for key, value in tree.items():
                logger.record_mean(key, float(value))
        return dict(logger.name_to_value)

    return Race(work, "`record_mean(float(x))`", ours, theirs, target=target, prepare=prepare)


def loop_race(products, steps, target=""):
    """The host sleeps as long as the device computes, so the two overlap unless logging waits."""

    @jax.jit
    def step(matrix):
        matrix = jax.lax.fori_loop(0, products, lambda _, m: jnp.tanh(m @ m.T / 64), matrix)
        return matrix, {key: matrix[0, index] for index, key in enumerate(KEYS)}

    start = jnp.asarray(np.random.default_rng(0).normal(size=(256, 256)), jnp.float32)
    jax.block_until_ready(step(start))
    began, matrix, outputs = time.perf_counter(), start, []
    for _ in range(steps):
        matrix, scalars = step(matrix)
        outputs.append(scalars)
    jax.block_until_ready(outputs)
    seconds = (time.perf_counter() - began) / steps
    means = {key: float(np.mean([float(each[key]) for each in outputs])) for key in KEYS}

    def loop(log):
        matrix = start
        for _ in range(steps):
            matrix, scalars = step(matrix)
            log(scalars)
            time.sleep(seconds)
        matrix.block_until_ready()

    def ours():
        metrics = rlm.Metrics()
        loop(metrics.add)
        return metrics.reduce()

    work = "a JAX loop with equal host and device work, logging 20 scalars a step"
    peer = f"the same loop with no logging, of {1000 * seconds:.0f} ms steps"
    return Race(work, peer, ours, lambda: loop(len) or means, target=target)


def devices():
    scalars = jax.jit(lambda x: {key: x / 8 + index for index, key in enumerate(KEYS)})
    work = "add 20 ready JAX scalars"
    yield scalars_race(work, lambda n: jax.block_until_ready(scalars(n)), target="2 / 2.2")
    yield loop_race(200, 8, target="0.9 / 0.99")
    yield loop_race(12, 30)
    if torch.cuda.is_available():
        ramp = torch.arange(20.0, device="cuda")
        yield scalars_race("add 20 CUDA scalars", lambda n: dict(zip(KEYS, ramp + n)))
