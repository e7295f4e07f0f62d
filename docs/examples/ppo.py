"""PPO on CartPole with torch. Run it again with the same folder, and it resumes.

SIGTERM to any rank makes all of them finish the iteration, save and leave.

python ppo.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 ppo.py
"""

import argparse
import os
import signal
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import rlmetrics as rlm

ENVS = 8
HORIZON = 128
EPOCHS = 6
MINIBATCH = 256
GAMMA = 0.98
LAMBDA = 0.9
CLIP = 0.2
KEEP = {"last": 1, "all": None, "none": 0}
RULES = {"/recent/*": rlm.Window(100), "/new/*": rlm.Stats(ddof=1), "interactions": rlm.Lifetime()}
signals = []  # Those that this rank has received.


class Transition(NamedTuple):
    """One step of all envs as arrays of (ENVS, ...), or a rollout as tensors of (HORIZON, ...)."""

    observation: np.ndarray
    action: np.ndarray
    log_prob: np.ndarray
    following: np.ndarray  # Where an episode ends, its last observation.
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def new_network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = new_network(outputs=2)
        self.value = new_network(outputs=1)

    def forward(self, observations):
        actions = torch.distributions.Categorical(logits=self.policy(observations))
        return actions, self.value(observations).squeeze(-1)


@torch.no_grad()
def advantages_of(agent, rollout):
    _, values = agent(rollout.observation)
    _, next_values = agent(rollout.following)
    next_values[rollout.terminated] = 0
    errors = rollout.reward.float() + GAMMA * next_values - values
    ended = rollout.terminated | rollout.truncated
    advantages = torch.zeros_like(errors)
    carried = 0.0
    for t in reversed(range(HORIZON)):
        carried = errors[t] + GAMMA * LAMBDA * torch.where(ended[t], 0.0, carried)
        advantages[t] = carried
    return advantages.flatten(), (advantages + values).flatten()


def learn(model, optimizer, rollout, advantages, targets):
    """Yield the statistics of each minibatch."""
    observations = rollout.observation.flatten(0, 1)
    actions = rollout.action.flatten()
    old_log_probs = rollout.log_prob.flatten()
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(actions)).split(MINIBATCH):
            choices, values = model(observations[batch])
            ratio = (choices.log_prob(actions[batch]) - old_log_probs[batch]).exp()
            gain = ratio * advantages[batch]
            clipped_gain = ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[batch]
            losses = {
                "policy": -torch.min(gain, clipped_gain).mean(),
                "value": (values - targets[batch]).square().mean(),
            }
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
            yield {"loss": losses, "entropy": choices.entropy()}


@torch.no_grad()
def act(agent, envs, observation):
    """Take one step of all envs, and return the next observation and the transition."""
    choices, _ = agent(torch.from_numpy(observation))
    action = choices.sample()
    after, reward, terminated, truncated, infos = envs.step(action.numpy())
    following = after.copy()
    for env in np.flatnonzero(terminated | truncated):
        following[env] = infos["final_obs"][env]
    log_prob = choices.log_prob(action).numpy()
    return after, Transition(
        observation, action.numpy(), log_prob, following, reward, terminated, truncated
    )


def stack(transitions):
    return Transition(*(torch.from_numpy(np.stack(field)) for field in zip(*transitions)))


def train(args):
    torch.manual_seed(0)
    agent = Agent()
    step = 0
    optimizer = torch.optim.Adam(agent.parameters(), 2e-3)
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", {"autoreset_mode": "SameStep"})

    comm = rlm.TorchComm() if dist.is_initialized() else rlm.LocalComm()
    metrics = rlm.Metrics(RULES, comm=comm)
    episodes = rlm.Episodes(ENVS, autoreset="same_step")
    logger = rlm.Logger(metrics, [rlm.Console(), rlm.CSV(args.folder / "progress.csv")], start=0)

    def write(path):
        torch.save((step, agent.state_dict(), optimizer.state_dict(), logger.state_dict()), path)

    checkpoints = rlm.Checkpoints(args.folder, write, keep=KEEP[args.keep], suffix=".pt", comm=comm)
    if latest := checkpoints.latest():
        step, *states = torch.load(latest, weights_only=True)
        for part, state in zip((agent, optimizer, logger), states):
            part.load_state_dict(state)
    else:
        logger.rewind(-1)  # A run may have logged rows, and died before it saved.
    should_save = rlm.Every(args.save_every, start=step)

    model = nn.parallel.DistributedDataParallel(agent) if dist.is_initialized() else agent
    seed = step + ENVS * comm.rank
    torch.manual_seed(seed)
    observation, _ = envs.reset(seed=seed)
    with logger:
        while step < args.steps:
            transitions = []
            for _ in range(HORIZON):
                observation, last = act(agent, envs, observation)
                transitions.append(last)
                step += ENVS * comm.size
                for ended in episodes.step(last.reward, last.terminated, last.truncated).values():
                    metrics.add({"recent": ended, "new": {"return": ended["return"]}}, step=step)

            rollout = stack(transitions)
            advantages, targets = advantages_of(agent, rollout)
            advantages = torch.from_numpy(rlm.standardize(advantages, comm)).float()
            for statistics in learn(model, optimizer, rollout, advantages, targets):
                metrics.add({"train": statistics})
            metrics.add({"interactions": ENVS * HORIZON})
            logger.log(step)
            leaving = any(comm.allgather(bool(signals)))
            if should_save(step) or step >= args.steps or leaving:
                checkpoints.save(step)  # Right after `log`, rank 0's state serves every rank.
            if leaving:
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40_960)
    parser.add_argument("--save-every", type=int, default=10_000)
    parser.add_argument("--keep", choices=KEEP, default="last")
    parser.add_argument("--folder", type=Path, default="runs/ppo")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    torch.set_num_threads(1)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    train(args)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
