"""GRPO on a toy task: repeat the prompt's word three times, and stop.

The samples of a prompt lie on all ranks. Both commands learn the same policy, to rounding:

    python grpo.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 grpo.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

import rlmetrics as rlm

WORDS = 4  # Each is a prompt, and a token.
STOP = WORDS  # The one other token.
MAX_TOKENS = 6
SAMPLES = 64  # Of all prompts together, in each iteration.
MICROBATCH = 12


def group_advantages(rewards, prompts, comm):
    """Scale each reward by the moments of its prompt's samples. Every rank must call this."""
    # In float32, 0.1 + 0.6 and 0.7 differ by 6e-8. The default `eps` would make that an advantage.
    advantages = rlm.standardize(rewards, comm, groups=prompts.tolist(), ddof=1, eps=1e-4)
    return torch.from_numpy(advantages).to(rewards)


@torch.no_grad()
def generate(logits, prompts, seeds):
    """Return the tokens, and a mask that is true up to each sample's first STOP."""
    tokens = []
    for prompt, seed in zip(prompts, seeds.tolist()):
        random = torch.Generator().manual_seed(seed)
        tokens.append(torch.multinomial(logits[prompt].softmax(-1), 1, generator=random)[:, 0])
    tokens = torch.stack(tokens)
    stops = (tokens == STOP).int()
    return tokens, stops.cumsum(1) == stops


def reward_of(prompts, tokens, mask):
    right = ((tokens == prompts[:, None]) & mask)[:, :3].sum(1)
    return 0.2 * right + 0.4 * (mask.sum(1) == 4)


def train(comm, args):
    logits = torch.zeros(WORDS, MAX_TOKENS, WORDS + 1, requires_grad=True)  # The whole policy.
    optimizer = torch.optim.SGD([logits], lr=4.0)
    own_samples = torch.arange(comm.rank, SAMPLES, comm.size)
    prompts = own_samples * WORDS // SAMPLES

    metrics = rlm.Metrics({"/length": rlm.Quantiles(0.5, 0.9), "/tokens": rlm.Sum()}, comm=comm)
    sinks = [rlm.Console(), rlm.CSV(args.folder / "progress.csv")]
    with rlm.Logger(metrics, sinks, start=0) as logger:
        logger.rewind(-1)  # Sets aside the rows of an earlier run.
        for step in range(SAMPLES, (args.iterations + 1) * SAMPLES, SAMPLES):
            tokens, mask = generate(logits, prompts, seeds=step + own_samples)
            rewards = reward_of(prompts, tokens, mask)
            advantages = group_advantages(rewards, prompts, comm)
            metrics.add({"reward": rewards, "length": mask.sum(1), "tokens": mask.sum()})

            optimizer.zero_grad()
            for rows in torch.arange(len(prompts)).split(MICROBATCH):
                choices = torch.distributions.Categorical(logits=logits[prompts[rows]])
                gains = choices.log_prob(tokens[rows]) * advantages[rows, None]
                (-gains[mask[rows]].sum() / SAMPLES).backward()
                metrics.add({"entropy": choices.entropy()}, weight=mask[rows])  # For each token.
            if comm.size > 1:
                dist.all_reduce(logits.grad)
            optimizer.step()
            logger.log(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--folder", type=Path, default="runs/grpo")
    args = parser.parse_args()
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
        train(rlm.TorchComm(), args)
        dist.barrier()
        dist.destroy_process_group()
    else:
        train(rlm.LocalComm(), args)


if __name__ == "__main__":
    main()
