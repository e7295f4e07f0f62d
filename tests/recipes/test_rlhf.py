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
        given = {"microbatches": microbatches(comm.rank), "learning_rate": 1e-6}
        recipe("Token masks and uneven microbatches", metrics=metrics, **given)
        return metrics.reduce()

    wanted = {"kl": KL[MASK].mean(), "max_ratio": RATIO[MASK].max(), "loss": LOSS[MASK].mean()}
    wanted |= {"reward": REWARD.mean(), "length": LENGTHS.mean(), "learning_rate": 1e-6}
    assert run_ranks(rank, 3) == [pytest.approx(wanted, rel=1e-12)] * 3


def whitened_on_uneven_ranks(advantages, mask):
    """Each of three ranks' result. The second has no sequences."""

    def rank(comm):
        rows = [slice(0, 1), slice(1, 1), slice(1, None)][comm.rank]
        whiten = recipe("Whitening masked advantages", comm=comm)["whiten"]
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


@pytest.mark.parametrize("names", [[7, 3, 0, 12], ["a/b", "max", "min_c", "td_error"]])
def test_a_group_may_lie_on_several_ranks(names):
    group_of = np.array([0, 1, 0, 2, 1, 0, 0, 2, 3, 1, 2, 0])
    rewards = np.where(group_of == 2, 0.1, REWARD)  # Group 2 is all equal, and 3 has one sample.
    rows_of_rank = np.split(np.arange(12), [2, 2, 9])

    def rank(comm):
        rows = rows_of_rank[comm.rank]
        metrics = rlm.Metrics(comm=comm)
        given = recipe("Statistics for each group", metrics=metrics, comm=comm)
        prompt_ids = [names[group] for group in group_of[rows]]
        return given["group_advantages"](prompt_ids, rewards[rows].tolist()), metrics.reduce()

    wanted = np.zeros(12)
    deviations = [0]
    for group in (0, 1):
        members = rewards[group_of == group]
        wanted[group_of == group] = (members - members.mean()) / members.std(ddof=1)
        deviations.append(members.std(ddof=1))
    for rows, (advantages, result) in zip(rows_of_rank, run_ranks(rank, 4)):
        assert advantages == pytest.approx(wanted[rows])
        assert result["group"] == pytest.approx({"std": np.mean(deviations), "all_equal": 0.5})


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


def test_results_for_each_prompt_go_to_a_file_and_make_no_keys(tmp_path):
    metrics = rlm.Metrics()
    for step, prompts in enumerate([["a", "b"], ["c", "d"]]):
        given = {"prompts": prompts, "rewards": torch.tensor([step, 0.5]), "step": step}
        recipe("Results for each prompt", metrics=metrics, rank=0, **given)
    assert metrics.reduce() == {"reward": 0.5}
    rows = read_jsonl(tmp_path / "run/samples-0.jsonl")
    got = [(row["step"], row["prompt"], row["reward"]) for row in rows]
    assert got == [(0, "a", 0), (0, "b", 0.5), (1, "c", 1), (1, "d", 0.5)]


def test_a_key_for_each_prompt_would_stay_under_sum():
    metrics = rlm.Metrics({"solved/*": rlm.Sum()})
    for prompt in "abc":
        metrics.add({"solved": {prompt: 1}})
        result = metrics.reduce()
    assert result == {"solved": {"a": 0, "b": 0, "c": 1}}
