"""Collect a learner's results step by step, as RLlib's class of the same name does."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

from rlmetrics._base.checks import describe, in_context, whole_number
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.towers._structure import copy_tree, fit, reduce_trees

LEARNER_INFO = "learner"
LEARNER_STATS_KEY = "learner_stats"
DEFAULT_POLICY_ID = "default_policy"

_is_tower = re.compile(r"tower_\d+").fullmatch


class LearnerInfoBuilder:
    """Reduces each step over its towers, and in `finalize` over the steps.

    Top-level `td_error` is concatenated, keys that start with `min_` or `max_` take the extreme,
    and the rest the mean. NaN is skipped, and each step counts once.

    >>> builder = LearnerInfoBuilder(num_devices=2)
    >>> builder.add_learn_on_batch_results({"tower_0": {"loss": 1}, "tower_1": {"loss": 3}})
    >>> builder.finalize()
    {'default_policy': {'loss': 2.0}}
    """

    def __init__(self, num_devices: int = 1, *, comm: Communicator | None = None) -> None:
        self.num_devices = whole_number("num_devices", num_devices, minimum=1)
        self.is_finalized = False
        self._comm = resolve(comm)
        self._steps: dict[Any, list[Any]] = {}
        self._examples: dict[Any, Any] = {}  # Lets the step that does not fit be the one to raise.

    def add_learn_on_batch_results(
        self, results: Mapping[Any, Any], policy_id: Hashable = DEFAULT_POLICY_ID
    ) -> None:
        """Add one step: a result, or one under each of `tower_0` and on, with keys to lay over."""
        self._add({policy_id: results})

    def add_learn_on_batch_results_multi_agent(
        self,
        results: Mapping[Any, Any] | None = None,
        *,
        all_policies_results: Mapping[Any, Any] | None = None,
    ) -> None:
        """Add one step for each policy, and skip `"batch_count"`. The keyword is RLlib's name."""
        if results is not None and all_policies_results is not None:
            raise TypeError("results and all_policies_results are one argument. Pass only one.")
        results = _mapping("results", all_policies_results if results is None else results)
        self._add({policy: step for policy, step in results.items() if policy != "batch_count"})

    def _add(self, by_policy: dict[Any, Any]) -> None:
        if self.is_finalized:
            raise RuntimeError("This LearnerInfoBuilder is finalized. Build a new one to add more.")
        steps, examples = {}, {}
        for policy, results in by_policy.items():
            try:
                steps[policy] = self._reduce_step(results)
                examples[policy] = fit(self._examples.get(policy), steps[policy])
            except (TypeError, ValueError) as error:
                raise in_context(f"Policy {policy!r}", error) from error
        self._examples.update(examples)
        for policy, step in steps.items():
            self._steps.setdefault(policy, []).append(step)

    def _reduce_step(self, results: Mapping[Any, Any] | None) -> Any:
        if results is None:
            return None
        _mapping("results", results)
        found = {key for key in results if isinstance(key, str) and _is_tower(key)}
        others = {k: copy_tree(value, (k,)) for k, value in results.items() if k not in found}
        if not found:
            return others
        names = [f"tower_{index}" for index in range(self.num_devices)]
        if found != set(names):
            raise ValueError(f"num_devices is {self.num_devices}, but results has {sorted(found)}.")
        towers = [results[name] for name in names]
        for name, tower in zip(names, towers):
            if tower is not None:
                _mapping(name, tower)
        step = reduce_trees(towers, keep_shape=False) or {}
        stats = step.get(LEARNER_STATS_KEY), others.get(LEARNER_STATS_KEY)
        if isinstance(stats[0], dict) and isinstance(stats[1], dict):
            others[LEARNER_STATS_KEY] = _lay_over(*stats)
        return _lay_over(step, others)

    def finalize(self) -> dict[Any, Any]:
        """Return each policy's result over the steps of all ranks. Collective: one allgather."""
        call, pooled = "LearnerInfoBuilder.finalize", dict[Any, list[Any]]()
        examples: dict[Any, Any] = {}
        ranks = exchange(self._comm, call, lambda: (self._steps, self._examples))
        for rank, (steps, rank_examples) in enumerate(ranks):
            for policy, example in rank_examples.items():
                try:
                    examples[policy] = fit(examples.get(policy), example)
                except ValueError as error:
                    raise in_context(f"Policy {policy!r} on rank {rank}", error) from None
                pooled.setdefault(policy, []).extend(steps[policy])
        info = {policy: reduce_trees(steps, keep_shape=True) for policy, steps in pooled.items()}
        self.is_finalized = True
        return info


def _mapping(name: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping, got {describe(value)}.")
    return value


def _lay_over(under: Any, over: Any) -> dict[Any, Any]:
    return {**under, **{k: v for k, v in over.items() if v is not None or k not in under}}
