"""Learn the values of a ring of states from prioritised replay, on three towers."""

import numpy as np
import torch

import rlmetrics as rlm

STATES = 8
TOWERS = 3
MINIBATCHES = 5
MINIBATCH = 32
GAMMA = 0.9


def run_tower(values, state, following, reward, weight):
    """Return one tower's share of the loss, and its result in the form that RLlib uses."""
    td_error = reward + GAMMA * values[following].detach() - values[state]
    loss = (weight * td_error.square()).mean()
    stats = {"loss": loss, "min_value": values[state].min(), "max_value": values[state].max()}
    return loss * len(state) / MINIBATCH, {rlm.LEARNER_STATS_KEY: stats, "td_error": td_error}


def main():
    torch.manual_seed(0)
    state = torch.randint(STATES, (1000,))
    following = (state + 1) % STATES
    reward = (following == 0).float()
    priority = torch.ones(len(state))
    values = torch.zeros(STATES, requires_grad=True)
    optimizer = torch.optim.SGD([values], lr=2.0)
    console = rlm.Console()
    should_print = rlm.Every(20, first=True)

    for iteration in range(1, 61):
        builder = rlm.LearnerInfoBuilder(num_devices=TOWERS)
        sampled = torch.multinomial(priority, MINIBATCHES * MINIBATCH, replacement=True)
        for batch in sampled.split(MINIBATCH):
            optimizer.zero_grad()
            results = {}
            weight = priority[batch].min() / priority
            for tower, part in enumerate(batch.split(rlm.split_evenly(MINIBATCH, TOWERS))):
                loss, result = run_tower(
                    values, state[part], following[part], reward[part], weight[part]
                )
                results[f"tower_{tower}"] = result
                loss.backward()
            optimizer.step()
            builder.add_learn_on_batch_results(results)
        info = builder.finalize()[rlm.DEFAULT_POLICY_ID]

        # Item i of td_error is still sample i, whichever minibatch and tower it went to.
        priority[sampled] = torch.from_numpy(np.abs(info["td_error"]) + 0.05) ** 0.6
        if should_print(iteration):
            console({**info, "priority": priority}, iteration)

    true_values = GAMMA ** np.arange(STATES)[::-1] / (1 - GAMMA**STATES)
    print(f"largest error in a value: {np.abs(values.detach().numpy() - true_values).max():.4f}")


if __name__ == "__main__":
    main()
