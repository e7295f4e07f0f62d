import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.recipes.page import recipe
from tests.support import NAN, need

torch = need("torch")

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(1, 9, 12)
MASK = np.arange(8) < LENGTHS[:, None]
KL, RATIO, LOSS = np.where(MASK, RANDOM.lognormal(size=(3, 12, 8)), 1e6)
REWARD = RANDOM.normal(size=12)


def microbatches(rank):
    """Rank 0 has 3 of uneven sizes, rank 1 has one, and rank 2 none. Each has its own padding."""
    for rows in [[slice(0, 1), slice(1, 6), slice(6, 8)], [slice(8, 12)], []][rank]:
        cut = rows, slice(LENGTHS[rows].max())
        batch = {"mask": MASK[cut].astype(int), "kl": KL[cut], "ratio": RATIO[cut]}
        batch |= {"reward": REWARD[rows], "loss": LOSS[rows][MASK[rows]].mean()}
        yield {k: torch.tensor(v, requires_grad=k != "mask") for k, v in batch.items()}


def test_uneven_microbatches_give_the_means_of_one_batch():
    def rank(comm):
        metrics = rlm.Metrics(comm=comm)
        given = {"microbatches": microbatches(comm.rank), "learning_rate": 1e-6}
        recipe("Token masks and uneven microbatches", metrics=metrics, **given)
        return metrics.reduce()

    wanted = {"kl": KL[MASK].mean(), "max_ratio": RATIO[MASK].max(), "loss": LOSS[MASK].mean()}
    wanted |= {"reward": REWARD.mean(), "length": LENGTHS.mean(), "learning_rate": 1e-6}
    assert run_ranks(rank, 3) == [pytest.approx(wanted, rel=1e-12)] * 3


@pytest.mark.parametrize("samples", [2, 9, 10])
def test_each_evaluation_sample_counts_once(samples):
    def score(batch):
        return [NAN if sample == 0 else 2**sample for sample in batch.tolist()]

    def rank(comm):
        metrics = rlm.Metrics({"score": rlm.Sum()}, comm=comm)
        given = {"dataset": range(samples), "batch_size": 3, "score": score}
        recipe("Padded evaluation samples", metrics=metrics, comm=comm, **given)
        return metrics.reduce()["eval"]["score"], metrics.skipped_nans

    assert run_ranks(rank, 3) == [(2**samples - 2, {"eval/score": 1})] * 3


def test_a_ratio_of_sums_is_in_its_row():
    written = []

    def rank(comm):
        given = {"microbatches": microbatches(comm.rank), "comm": comm}
        sinks = [lambda row, step: written.append(row)]
        logger = recipe("A ratio of sums", sinks=sinks, **given)["logger"]
        return logger.log(1)["reward_per_token"], "reward_per_token" in logger.log(2)

    wanted = pytest.approx(REWARD.sum() / LENGTHS.sum())
    assert run_ranks(rank, 3) == [(wanted, False)] * 3
    assert written[0]["reward_per_token"] == wanted


def test_the_names_of_sources_may_hold_slashes():
    sources = np.array(["openai/gsm8k", "openai", "sort_max", "openai/max"] * 2 + ["a/b/c"] * 4)

    def rank(comm):
        rows = [slice(0, 3), slice(3, 12)][comm.rank]
        given = {"sources": sources[rows], "rewards": torch.tensor(REWARD[rows])}
        metrics = recipe("Rewards by data source", comm=comm, **given)["metrics"]
        return rlm.Logger(metrics, []).log(1)

    for row in run_ranks(rank, 2):
        for source in sources:
            assert row[f"reward/{source}"] == pytest.approx(REWARD[sources == source].mean())
            assert row[f"samples/{source}"] == (sources == source).sum()
