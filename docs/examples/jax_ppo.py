"""PPO on CartPole in plain JAX. One jitted call plays a rollout of all envs and learns from it.

With several processes the envs are sharded over them and the weights are replicated. The same lines
log both, and each value counts once. Gradients that are summed over shards round differently, so
the two runs start with the same episodes and then drift apart.

python jax_ppo.py
python jax_ppo.py --processes 2 --rank 0 & python jax_ppo.py --processes 2 --rank 1
"""

import argparse
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rlmetrics as rlm

ENVS = 64
HORIZON = 64
EPOCHS = 8
TIME_LIMIT = 500
GAMMA = 0.98
LAMBDA = 0.9
CLIP = 0.2
LEARNING_RATE = 4e-3
RULES = {"/episode/*": rlm.Stats(), "train/interactions": rlm.Lifetime()}


@jax.tree_util.register_dataclass
@dataclass
class Env:
    physics: jax.Array  # The cart's place and speed, and the pole's angle and spin.
    score: jax.Array
    length: jax.Array
    key: jax.Array


@jax.tree_util.register_dataclass
@dataclass
class Training:
    """Scalars, of which every process has a copy."""

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    interactions: jax.Array


class Learner(NamedTuple):
    """The networks, with Adam's moving averages of their gradients and its count of updates."""

    params: dict
    mean: dict
    square: dict
    updates: jax.Array


def reset(key):
    key, start = jax.random.split(key)
    physics = jax.random.uniform(start, (4,), minval=-0.05, maxval=0.05)
    return Env(physics, jnp.zeros(()), jnp.zeros((), int), key)


def push(physics, action):
    """Move the cart and the pole on by 20 ms, with the constants of Gymnasium's CartPole."""
    _, speed, angle, spin = physics
    sin = jnp.sin(angle)
    cos = jnp.cos(angle)
    thrust = (20.0 * action - 10.0 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * thrust) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    return physics + 0.02 * jnp.array([speed, thrust - 0.05 * turn * cos / 1.1, spin, turn])


def new_network(key, outputs):
    shapes = [(4, 32), (32, 32), (32, outputs)]
    return [
        (jax.nn.initializers.orthogonal(gain)(key, shape), jnp.zeros(shape[1]))
        for key, shape, gain in zip(jax.random.split(key, 3), shapes, (1.4, 1.4, 0.01))
    ]


def forward(network, x):
    for weights, bias in network[:-1]:
        x = jnp.tanh(x @ weights + bias)
    weights, bias = network[-1]
    return x @ weights + bias


def value_of(params, physics):
    return 10 * forward(params["value"], physics)[..., 0]


def step(params, env):
    """Take one step of one env, which starts again if its episode ends."""
    key, choice = jax.random.split(env.key)
    log_probs = jax.nn.log_softmax(forward(params["policy"], env.physics))
    action = jax.random.categorical(choice, log_probs)
    reward = jnp.ones(())
    after = Env(push(env.physics, action), env.score + reward, env.length + 1, key)
    fell = (abs(after.physics[0]) > 2.4) | (abs(after.physics[2]) > jnp.radians(12))
    done = fell | (after.length == TIME_LIMIT)
    transition = {
        "physics": env.physics,
        "action": action,
        "log_prob": log_probs[action],
        "reward": reward,
        "next_value": jnp.where(fell, 0.0, value_of(params, after.physics)),
        "done": done,
        "score": after.score,
    }
    next_env = jax.tree.map(lambda new, old: jnp.where(done, new, old), reset(key), after)
    return next_env, transition


def advantages_of(rollout, values):
    def back(later, now):
        error, done = now
        advantage = error + GAMMA * LAMBDA * ~done * later
        return advantage, advantage

    errors = rollout["reward"] + GAMMA * rollout["next_value"] - values
    _, advantages = jax.lax.scan(back, jnp.zeros(ENVS), (errors, rollout["done"]), reverse=True)
    return advantages


def loss(params, rollout, advantages, targets):
    log_probs = jax.nn.log_softmax(forward(params["policy"], rollout["physics"]))
    chosen = jnp.where(rollout["action"], log_probs[..., 1], log_probs[..., 0])
    ratio = jnp.exp(chosen - rollout["log_prob"])
    policy = -jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages).mean()
    value = jnp.square(value_of(params, rollout["physics"]) - targets).mean()
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    return policy + value, (policy, value, entropy)


def adam(learner, grads):
    params, mean, square, updates = learner
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g**2, square, grads)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.999 ** (updates + 1)) / (1 - 0.9 ** (updates + 1))
    params = jax.tree.map(lambda p, m, s: p - rate * m / (s**0.5 + 1e-6), params, mean, square)
    return Learner(params, mean, square, updates + 1)


def begin():
    policy_key, value_key, envs_key = jax.random.split(jax.random.PRNGKey(0), 3)
    params = {"policy": new_network(policy_key, 2), "value": new_network(value_key, 1)}
    zeros = jax.tree.map(jnp.zeros_like, params)
    learner = Learner(params, mean=zeros, square=zeros, updates=jnp.zeros((), int))
    envs = jax.vmap(reset)(jax.random.split(envs_key, ENVS))
    return learner, envs


def iterate(learner, envs):
    """Return the new learner and envs, the rollout as arrays of (HORIZON, ENVS), and statistics."""
    params = learner.params
    step_all = jax.vmap(functools.partial(step, params))
    envs, rollout = jax.lax.scan(lambda envs, _: step_all(envs), envs, length=HORIZON)
    values = value_of(params, rollout["physics"])
    advantages = advantages_of(rollout, values)
    targets = advantages + values
    advantages = (advantages - advantages.mean()) / advantages.std()
    gradient = jax.grad(loss, has_aux=True)

    def epoch(learner, _):
        grads, statistics = gradient(learner.params, rollout, advantages, targets)
        return adam(learner, grads), statistics

    learner, statistics = jax.lax.scan(epoch, learner, length=EPOCHS)
    policy_loss, value_loss, entropy = map(jnp.mean, statistics)
    training = Training(policy_loss, value_loss, entropy, interactions=jnp.array(values.size))
    return learner, envs, rollout, training


def train(args):
    mesh = Mesh(np.array(jax.devices()), "envs")
    replicated = NamedSharding(mesh, PartitionSpec())
    by_env = NamedSharding(mesh, PartitionSpec("envs"))
    by_column = NamedSharding(mesh, PartitionSpec(None, "envs"))
    learner, envs = jax.jit(begin, out_shardings=(replicated, by_env))()
    shardings = replicated, by_env, by_column, replicated
    advance = jax.jit(iterate, donate_argnums=(0, 1), out_shardings=shardings)

    metrics = rlm.Metrics(RULES, comm=rlm.JaxComm())
    sinks = [rlm.Console(), rlm.CSV(args.folder / "progress.csv")]
    with rlm.Logger(metrics, sinks, start=0) as logger:
        logger.rewind(-1)  # Sets aside the rows of an earlier run.
        for iteration in range(1, args.iterations + 1):
            learner, envs, rollout, training = advance(learner, envs)
            # Neither call waits for `advance`, and the next `advance` may donate `envs`.
            metrics.add({"episode": {"return": rollout["score"]}}, weight=rollout["done"])
            metrics.add({"train": training, "episode": {"steps_so_far": envs.length}})
            if iteration % args.log_every == 0:
                logger.log(iteration * HORIZON * ENVS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--log-every", type=int, default=5)
    parser.add_argument("--folder", type=Path, default="runs/jax_ppo")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--port", type=int, default=9876)
    args = parser.parse_args()
    if args.processes > 1:
        address = f"127.0.0.1:{args.port}"
        jax.distributed.initialize(
            address, args.processes, args.rank, coordinator_bind_address=address
        )
    train(args)


if __name__ == "__main__":
    main()
