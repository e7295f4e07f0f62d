"""Serve actions to observer processes over torch RPC, one by one and in batches, and time both."""

import argparse
import os
import socket
import sys
import threading

import gymnasium as gym
import torch
from torch.distributed import rpc

import rlmetrics as rlm

OBSERVERS = 3
RULES = {
    "*_seconds": rlm.Quantiles(0.5, 0.99),
    "actions": rlm.Sum(),
    "actions_per_second": rlm.Rate(),
}

# The agent's state, which its RPC threads share.
metrics = rlm.Metrics(RULES)
policy = torch.nn.Sequential(torch.nn.Linear(4, 256), torch.nn.ReLU(), torch.nn.Linear(256, 2))
waiting = []
waiting_lock = threading.Lock()


@metrics.timer("policy_seconds")
@torch.no_grad()
def choose(observations):
    # A count over the whole run's time. A mean of each call's rate would favour the quick calls.
    count = len(observations)
    metrics.add({"actions": count, "actions_per_second": count, "batch_size": count})
    logits = policy(torch.stack(observations))
    return torch.distributions.Categorical(logits=logits).sample().tolist()


def act_alone(observation):
    return choose([observation])[0]


@rpc.functions.async_execution
def act_in_batch(observation):
    answer = torch.futures.Future()
    with waiting_lock:
        waiting.append((observation, answer))
        if len(waiting) < OBSERVERS:
            return answer
        observations, answers = zip(*waiting)
        waiting.clear()
    for future, action in zip(answers, choose(observations)):
        future.set_result(action)
    return answer


def observe(act, steps, seed):
    """Runs on an observer, and returns its round-trip times for the agent to merge."""
    own = rlm.Metrics(RULES)
    env = gym.make("CartPole-v1")
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        with own.timer("round_trip_seconds"):
            action = rpc.rpc_sync("agent", act, (torch.from_numpy(observation),))
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()
    return own.drain()


def run(act, steps):
    metrics.reset()
    calls = [rpc.rpc_async(f"observer{n}", observe, (act, steps, n)) for n in range(OBSERVERS)]
    metrics.merge(*torch.futures.wait_all(calls))
    return metrics.reduce()


def serve(rank, port, steps):
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}")
    name = "agent" if rank == 0 else f"observer{rank - 1}"
    rpc.init_rpc(name, rank=rank, world_size=1 + OBSERVERS, rpc_backend_options=options)
    if rank == 0:
        run(act_alone, 20)  # Warms up.
        runs = {"unbatched": run(act_alone, steps), "batched": run(act_in_batch, steps)}
        rlm.Console()(runs, steps)
    rpc.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="for each observer, in each run")
    args = parser.parse_args()
    for variable in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torch.multiprocessing.spawn(serve, (port, args.steps), nprocs=1 + OBSERVERS)


if __name__ == "__main__":
    main()
