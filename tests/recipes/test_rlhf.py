import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.recipes.page import recipe
from tests.support import INF, NAN, need
from tests.support.logs import read_jsonl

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
        recipe("Token masks", metrics=metrics, microbatches=microbatches(comm.rank))
        return metrics.reduce()

    wanted = {"kl": KL[MASK].mean(), "max_ratio": RATIO[MASK].max(), "loss": LOSS[MASK].mean()}
    wanted |= {"reward": REWARD.mean(), "length": LENGTHS.mean()}
    assert run_ranks(rank, 3) == [pytest.approx(wanted, rel=1e-12)] * 3


def whitened_on_uneven_ranks(advantages, mask):
    """Each of three ranks' result. The second has no sequences."""

    def rank(comm):
        rows = [slice(0, 1), slice(1, 1), slice(1, None)][comm.rank]
        whiten = recipe("Whitening in torch", comm=comm)["whiten"]
        return whiten(advantages[rows], mask[rows])

    return run_ranks(rank, 3)


@pytest.mark.parametrize("mask_type", [torch.bool, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("padding", [1e6, NAN, INF])
def test_advantages_are_whitened_by_the_tokens_of_all_ranks(mask_type, padding):
    advantages = np.where(MASK, KL, padding).astype(np.float32)
    parts = whitened_on_uneven_ranks(torch.tensor(advantages), torch.tensor(MASK).to(mask_type))
    tokens = advantages[MASK].astype(np.float64)
    wanted = np.zeros(MASK.shape)
    wanted[MASK] = (tokens - tokens.mean()) / tokens.std(ddof=1)
    assert {part.dtype for part in parts} == {torch.float32}
    np.testing.assert_allclose(torch.cat(parts), wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_advantages_without_a_spread_whiten_to_zero(tokens):
    mask = torch.arange(6).reshape(3, 2) < tokens
    parts = whitened_on_uneven_ranks(torch.full((3, 2), 0.1), mask)
    assert torch.cat(parts).tolist() == [[0, 0]] * 3


def test_no_gradient_flows_through_the_moments():
    advantages = torch.tensor([1.0, 3.0, 5.0, NAN], requires_grad=True)
    whiten = recipe("Whitening in torch", comm=None)["whiten"]
    whiten(advantages, torch.tensor([1, 1, 1, 0])).sum().backward()
    assert advantages.grad.tolist() == [0.5, 0.5, 0.5, 0]  # Through the mean, all would be 0.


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


def test_sources_become_columns_and_prompts_become_rows(tmp_path):
    sources = np.array(["openai/gsm8k", "openai", "sort_max", "openai/max"] * 2 + ["/a/b"] * 4)

    def rank(comm):
        rows = [slice(0, 3), slice(3, 12)][comm.rank]
        given = {"sources": sources[rows], "prompts": range(12)[rows], "step": 1}
        given |= {"rewards": torch.tensor(REWARD[rows]), "resumed_step": -1}
        metrics = recipe("Sources and prompts", comm=comm, **given)["metrics"]
        return rlm.Logger(metrics, []).log(1)

    run_ranks(rank, 2)  # An earlier run in the same folder.
    for row in run_ranks(rank, 2):
        for source in sources:
            assert row[f"reward/{source}"] == pytest.approx(REWARD[sources == source].mean())
            assert row[f"samples/{source}"] == (sources == source).sum()
    rows = [row for rank in (0, 1) for row in read_jsonl(tmp_path / f"run/samples-{rank}.jsonl")]
    assert [(row["prompt"], row["reward"]) for row in rows] == list(enumerate(REWARD))
