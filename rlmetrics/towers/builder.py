"""Collect a learner's results step by step, as RLlib's class of the same name does.

Unlike in the rest of the package, a list or a tuple is a branch here, as it is for RLlib. One walk,
`_combine`, copies a step, checks it against the earlier ones, and reduces towers and steps. It is
not dm-tree's, because keys may differ between results.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import tree

from rlmetrics._base.arrays import NUMBER_TYPES, snapshot
from rlmetrics._base.checks import describe, in_context, whole_number
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.towers.leaf import TD_ERROR_PATH, reduce_leaf, reduce_numbers
from rlmetrics.trees import AnyPath, check_depth, children, name_of

LEARNER_INFO = "learner"
LEARNER_STATS_KEY = "learner_stats"
DEFAULT_POLICY_ID = "default_policy"

_TOWER_KEY = re.compile(r"tower_\d+")

# The kinds of node, in the words of the errors. An attrs instance counts as a tuple.
_DICT = "a dict"
_SEQUENCE = "a list or tuple"
_STRING = "a string"
_NUMBER = "a number or an array"

_Reduce = Callable[[AnyPath, Sequence[Any]], Any]  # From the leaves under a path to one leaf.
_Step = dict[Any, Any] | None  # The result of one batch, copied and reduced over its towers.


class LearnerInfoBuilder:
    """A drop-in for RLlib's class: it reduces each step over its towers, and then over the steps.

    A step is the result of one batch. A top-level `td_error` is concatenated, a key that starts
    with `min_` or `max_` takes the extreme, and any other the mean. These rules are RLlib's, and
    are not those of `reduce_towers`:

    - `q_max` and a nested `td_error` are averaged. `min_` is case-sensitive, and also catches
      SAC's `min_qf_pi`, which is no extreme.
    - A list or a tuple is reduced item by item and stays one, where `reduce_towers` pools its
      items into one number.
    - Each step counts once, whatever its batch size, so the result is a mean of means. There are
      no weights or masks.

    As in `reduce_towers`, NaN is skipped and nothing reports that.

    Args:
        num_devices: How many towers a step has, if it has any.
        comm: The ranks whose steps `finalize` pools. None means this process alone.
        keep_shapes: Whether the mean of arrays of one shape, across steps, has that shape, as in
            RLlib's earlier releases. False gives one number, as today's RLlib does. Across towers
            it is always one number.

    Attributes:
        num_devices: As given.
        is_finalized: Whether `finalize` has returned, after which nothing can be added.

    >>> builder = LearnerInfoBuilder(num_devices=2)
    >>> builder.add_learn_on_batch_results({"tower_0": {"loss": 1}, "tower_1": {"loss": 3}})
    >>> builder.finalize()
    {'default_policy': {'loss': 2.0}}
    """

    _keep_shapes = True  # For a builder that was pickled by a release without this option.

    def __init__(
        self, num_devices: int = 1, *, comm: Communicator | None = None, keep_shapes: bool = True
    ) -> None:
        self.num_devices = whole_number("num_devices", num_devices, minimum=1)
        self.is_finalized = False
        self._comm = resolve(comm)
        self._keep_shapes = keep_shapes
        self._steps: dict[Hashable, list[_Step]] = {}
        # For each policy, one step with all its keys so far, of which only the structure matters.
        # A step that clashes with it is refused as it is added, and so cannot make `finalize` fail.
        self._examples: dict[Hashable, _Step] = {}

    def add_learn_on_batch_results(
        self, results: Mapping[Any, Any], policy_id: Hashable = DEFAULT_POLICY_ID
    ) -> None:
        """Add one step of one policy. A step that is refused changes nothing.

        Args:
            results: Nested numbers, arrays, tensors and strings, which are copied. If it has the
                keys `tower_0` and on, one for each device, those are reduced to one result. Its
                other keys then replace those of the towers, one by one under `learner_stats`.
            policy_id: The key of this policy in what `finalize` returns.

        >>> builder = LearnerInfoBuilder()
        >>> builder.add_learn_on_batch_results({"max_q": 2, "td_error": [0.5]}, "agent")
        >>> builder.add_learn_on_batch_results({"max_q": 7, "td_error": [1.5]}, "agent")
        >>> builder.finalize()
        {'agent': {'max_q': 7, 'td_error': array([0.5, 1.5])}}
        """
        self._add({policy_id: results})

    def add_learn_on_batch_results_multi_agent(
        self,
        results: Mapping[Any, Any] | None = None,
        *,
        all_policies_results: Mapping[Any, Any] | None = None,
    ) -> None:
        """Add one step of each of several policies, or of none if one is refused.

        Args:
            results: For each policy's id, what `add_learn_on_batch_results` takes. The key
                `"batch_count"` is skipped.
            all_policies_results: RLlib's name for `results`. Pass only one of the two.

        >>> builder = LearnerInfoBuilder()
        >>> builder.add_learn_on_batch_results_multi_agent({"a": {"loss": 1}, "batch_count": 64})
        >>> builder.finalize()
        {'a': {'loss': 1.0}}
        """
        if results is None:
            results = all_policies_results
        elif all_policies_results is not None:
            raise TypeError("results and all_policies_results are one argument. Pass only one.")
        by_policy = _as_dict("results", results)
        self._add({policy: step for policy, step in by_policy.items() if policy != "batch_count"})

    def finalize(self) -> dict[Any, Any]:
        """Reduce each policy's steps, those of all ranks. Collective: one allgather.

        Returns:
            For each policy's id, one result with the structure of its steps, whose leaves are
            Python numbers, strings and numpy arrays. It is the same on every rank.

        >>> import numpy as np
        >>> builder = LearnerInfoBuilder(keep_shapes=False)
        >>> builder.add_learn_on_batch_results({"alpha": np.array([0.97])})
        >>> builder.finalize()
        {'default_policy': {'alpha': 0.97}}
        """
        ranks = exchange(
            self._comm, "LearnerInfoBuilder.finalize", lambda: (self._steps, self._examples)
        )
        all_steps: dict[Hashable, list[_Step]] = {}
        all_examples: dict[Hashable, _Step] = {}
        for rank, (steps, examples) in enumerate(ranks):
            for policy, example in examples.items():
                try:
                    all_examples[policy] = _combine([all_examples.get(policy), example])
                except ValueError as error:
                    raise in_context(f"Policy {policy!r} on rank {rank}", error) from None
                all_steps.setdefault(policy, []).extend(steps[policy])
        reduce = functools.partial(reduce_leaf, keep_shapes=self._keep_shapes)
        info = {policy: _combine(steps, reduce) for policy, steps in all_steps.items()}
        self.is_finalized = True
        return info

    def _add(self, by_policy: dict[Hashable, object]) -> None:
        if self.is_finalized:
            raise RuntimeError("This LearnerInfoBuilder is finalized. Build a new one to add more.")
        steps = {}
        examples = {}
        for policy, results in by_policy.items():
            try:
                steps[policy] = _read_step(results, self.num_devices)
                examples[policy] = _combine([self._examples.get(policy), steps[policy]])
            except (TypeError, ValueError) as error:
                raise in_context(f"Policy {policy!r}", error) from error
        self._examples.update(examples)
        for policy, step in steps.items():
            self._steps.setdefault(policy, []).append(step)


def _read_step(results: object, num_devices: int) -> _Step:
    """A copy of one step, with its towers reduced to one result."""
    if results is None:
        return None
    items = _as_dict("results", results)
    found = [key for key in items if isinstance(key, str) and _TOWER_KEY.fullmatch(key)]
    others: dict[Any, Any] = _combine([{key: items[key] for key in items if key not in found}])
    if not found:
        return others
    names = [f"tower_{index}" for index in range(num_devices)]
    if set(found) != set(names):
        raise ValueError(f"num_devices is {num_devices}, but results has {found}.")
    towers = [_as_dict(name, items[name]) for name in names if items[name] is not None]
    step = _combine(towers, reduce_leaf) or {}

    tower_stats = step.get(LEARNER_STATS_KEY)
    other_stats = others.get(LEARNER_STATS_KEY)
    if isinstance(tower_stats, dict) and isinstance(other_stats, dict):
        others[LEARNER_STATS_KEY] = _updated(tower_stats, other_stats)
    return _updated(step, others)


def _as_dict(name: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping, got {describe(value)}.")
    return _items_of(value)


def _updated(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of `old` with the items of `new`, except that a None replaces nothing."""
    return old | {key: old.get(key) if value is None else value for key, value in new.items()}


def _example(path: AnyPath, leaves: Sequence[Any]) -> Any:
    """A copy of a lone leaf. Of several, one that can be reduced with whatever all of them can."""
    first, *others = leaves
    if not others:
        return snapshot(repr(name_of(path)), first)
    if path == TD_ERROR_PATH and not isinstance(first, str):
        return reduce_leaf(path, leaves)[:1]  # This raises if their rows differ in shape.
    return first


def _combine(nodes: Sequence[Any], reduce: _Reduce = _example, path: AnyPath = ()) -> Any:
    """One new tree with the keys of all `nodes`, and at each leaf `reduce` of what they have there.

    It skips None, and raises `ValueError` where the structures clash. By default it copies a lone
    tree, and of several gives an example: a tree that fits whatever fits all of them.
    """
    nodes = [node for node in nodes if node is not None]
    if not nodes:
        return None
    kind = _common_kind(nodes, path)
    if kind in (_STRING, _NUMBER):
        return reduce(path, nodes)

    check_depth(path)
    branches = [_items_of(node) for node in nodes]
    items = _combine_items(branches, reduce, path)
    if kind == _DICT:
        return items
    for node, branch in zip(nodes, branches):
        if list(branch) == list(items):
            return _sequence_like(node, list(items.values()))
    raise ValueError(f"{name_of(path)!r} is a tuple with other fields in a later result.")


def _combine_items(
    branches: list[dict[Any, Any]], reduce: _Reduce, path: AnyPath
) -> dict[Any, Any]:
    """Nearly all stats are plain numbers, so those are spared a call of `_combine` each."""
    keys = list(branches[0])
    if any(list(branch) != keys for branch in branches):  # Give all the same keys, in one order.
        blank = dict.fromkeys(itertools.chain(*branches))
        branches = [blank | branch for branch in branches]
    values = [branch.values() for branch in branches]
    is_example = reduce is _example
    if is_example and NUMBER_TYPES.issuperset(map(type, itertools.chain(*values))):
        return dict(branches[0])  # Numbers cannot clash, and need no copy.
    items = {}
    for key, below in zip(branches[0], zip(*values)):
        number = None if is_example else reduce_numbers(key, below)
        items[key] = _combine(below, reduce, (*path, key)) if number is None else number
    return items


def _items_of(branch: Any) -> dict[Any, Any]:
    """The children of a branch by key, by field name or by position."""
    if type(branch) is dict:
        return branch
    named = children(branch)
    return dict(enumerate(branch) if named is None else named)


def _sequence_like(branch: Any, values: list[Any]) -> Any:
    try:
        # `traverse` enters a node if the function returns None, and otherwise replaces it.
        top_level = tree.traverse(lambda node: None if node is branch else 0, branch)
        return tree.unflatten_as(top_level, values)
    except TypeError:  # A type such as `range` or `torch.Size` cannot hold a mean.
        if children(branch) is not None:  # A tuple would lose the rules of its named fields.
            raise
        return tuple(values)


def _common_kind(nodes: Sequence[Any], path: AnyPath) -> str:
    one_of_each_type = {type(node): node for node in nodes}.values()
    first, *others = dict.fromkeys([_kind(node, path) for node in one_of_each_type])
    if others:
        raise ValueError(
            f"{name_of(path)!r} is {first} in one result but {others[0]} in a later one. "
            "Give one of them another key."
        )
    return first


def _kind(node: Any, path: AnyPath) -> str:
    if isinstance(node, str):
        return _STRING
    has_keys = children(node) is not None
    # dm-tree cannot rebuild a dataclass, so one comes back as a dict.
    if isinstance(node, Mapping) or (has_keys and is_dataclass(node)):
        return _DICT
    # `is_nested` alone would let in the views of a dict, and `Sequence` alone bytes.
    has_items = has_keys or isinstance(node, Sequence)
    if has_items and tree.is_nested(node) and path != TD_ERROR_PATH:  # There, a list is an array.
        return _SEQUENCE
    return _NUMBER
