"""PPO on CartPole with torch. Run it again with the same folder, and it resumes.

SIGTERM to any rank makes all of them finish the iteration, save and leave.

python ppo.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 ppo.py
"""

import argparse
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import rlmetrics as rlm

ENVS, HORIZON, EPOCHS, MINIBATCH, GAMMA, LAMBDA, CLIP = 8, 128, 6, 256, 0.98, 0.9, 0.2
KEEP = {"last": 1, "all": None, "none": 0}
RULES = {"recent/*": rlm.Window(100), "new/*": rlm.Stats(ddof=1), "interactions": rlm.Lifetime()}
signals = []  # Those that this rank has received.


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.value = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (2, 1)
        )

    def forward(self, observations):
        actions = torch.distributions.Categorical(logits=self.policy(observations))
        return actions, self.value(observations).squeeze(-1)


@torch.no_grad()
def advantages_of(agent, observations, following, rewards, terminated, truncated):
    values = agent(observations)[1]
    errors = rewards.float() + GAMMA * ~terminated * agent(following)[1] - values
    advantages, carried = torch.zeros_like(errors), 0.0
    for t in reversed(range(HORIZON)):
        carried = errors[t] + GAMMA * LAMBDA * ~(terminated[t] | truncated[t]) * carried
        advantages[t] = carried
    return advantages.flatten(), (advantages + values).flatten()


def learn(model, optimizer, observations, actions, old_log_probs, advantages, targets):
    """Yield the statistics of each minibatch."""
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(actions)).split(MINIBATCH):
            choices, values = model(observations[batch])
            ratio = (choices.log_prob(actions[batch]) - old_log_probs[batch]).exp()
            gains = ratio * advantages[batch], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[batch]
            losses = {
                "policy": -torch.min(*gains).mean(),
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
    chosen = action, choices.log_prob(action)
    return after, (*chosen, observation, following, reward, terminated, truncated)


def train(args):
    torch.manual_seed(0)
    agent, step = Agent(), 0
    optimizer = torch.optim.Adam(agent.parameters(), 2e-3)
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", {"autoreset_mode": "SameStep"})

    comm = rlm.TorchComm() if dist.is_initialized() else rlm.LocalComm()
    metrics = rlm.Metrics(RULES, comm=comm)
    episodes = rlm.Episodes(ENVS, autoreset="same_step")
    logger = rlm.Logger(metrics, [rlm.Console(), rlm.CSV(args.folder / "progress.csv")])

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
            rollout = []
            for _ in range(HORIZON):
                observation, transition = act(agent, envs, observation)
                rollout.append(transition)
                step += ENVS * comm.size
                for ended in episodes.step(*transition[-3:]).values():
                    metrics.add({"recent": ended, "new": {"return": ended["return"]}}, step=step)

            actions, log_probs, *outcomes = (torch.from_numpy(np.stack(x)) for x in zip(*rollout))
            advantages, targets = advantages_of(agent, *outcomes)
            advantages = torch.from_numpy(rlm.standardize(advantages, comm)).float()
            samples = (x.flatten(0, 1) for x in (outcomes[0], actions, log_probs))
            for statistics in learn(model, optimizer, *samples, advantages, targets):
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
