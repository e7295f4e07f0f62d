"""Collect a learner's results step by step, as RLlib's class of the same name does.

Results are walked with dm-tree's idea of structure, but with the union of their keys. So unlike in
the rest of the package, a list or a tuple is a branch here, as it is for RLlib.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import tree

from rlmetrics._base.arrays import NUMBER_TYPES, Array, as_rows, snapshot
from rlmetrics._base.checks import describe, in_context, whole_number
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.towers.leaf import TD_ERROR_PATH, join_td_errors, reduce_leaf, reduce_numbers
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

_LEAF_KINDS = (_STRING, _NUMBER)
_KIND_OF_TYPE = {dict: _DICT, np.ndarray: _NUMBER, **dict.fromkeys(NUMBER_TYPES, _NUMBER)}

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
        # For each policy, one step with all its keys so far. A step that clashes with it is
        # refused as it is added, and so cannot make `finalize` fail.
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
                    all_examples[policy] = _union_example(all_examples.get(policy), example)
                except ValueError as error:
                    raise in_context(f"Policy {policy!r} on rank {rank}", error) from None
                all_steps.setdefault(policy, []).extend(steps[policy])
        info = {
            policy: _reduce_trees(steps, keep_shapes=self._keep_shapes)
            for policy, steps in all_steps.items()
        }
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
                examples[policy] = _union_example(self._examples.get(policy), steps[policy])
            except (TypeError, ValueError) as error:
                raise in_context(f"Policy {policy!r}", error) from error
        self._examples.update(examples)
        for policy, step in steps.items():
            self._steps.setdefault(policy, []).append(step)


def _read_step(results: object, num_devices: int) -> _Step:
    if results is None:
        return None
    towers = {}
    others = {}
    for key, value in _as_dict("results", results).items():
        if isinstance(key, str) and _TOWER_KEY.fullmatch(key):
            towers[key] = value
        else:
            others[key] = _copy_tree(value, (key,))
    if not towers:
        return others

    step = _reduce_over_towers(towers, num_devices)
    tower_stats = step.get(LEARNER_STATS_KEY)
    other_stats = others.get(LEARNER_STATS_KEY)
    if isinstance(tower_stats, dict) and isinstance(other_stats, dict):
        others[LEARNER_STATS_KEY] = _updated(tower_stats, other_stats)
    return _updated(step, others)


def _reduce_over_towers(towers: dict[str, object], num_devices: int) -> dict[Any, Any]:
    names = [f"tower_{index}" for index in range(num_devices)]
    if set(towers) != set(names):
        raise ValueError(f"num_devices is {num_devices}, but results has {sorted(towers)}.")
    results = [_as_dict(name, towers[name]) for name in names if towers[name] is not None]
    return _reduce_trees(results, keep_shapes=False) or {}


def _as_dict(name: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping, got {describe(value)}.")
    return _items_of(value)


def _updated(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of `old` with the items of `new`, except that a None replaces nothing."""
    updated = dict(old)
    for key, value in new.items():
        if value is not None or key not in old:
            updated[key] = value
    return updated


def _reduce_trees(nodes: Sequence[Any], path: AnyPath = (), *, keep_shapes: bool) -> Any:
    """Reduce the results of several towers or steps to one, which shares nothing with them."""
    nodes = [node for node in nodes if node is not None]
    if not nodes or _common_kind(nodes, path) in _LEAF_KINDS:
        return reduce_leaf(path, nodes, keep_shapes=keep_shapes)

    branches = [_items_of(node) for node in nodes]
    items = {}
    for key, below in _by_key(branches):
        number = reduce_numbers(key, below)
        if number is None:
            items[key] = _reduce_trees(below, (*path, key), keep_shapes=keep_shapes)
        else:
            items[key] = number
    return _rebuild(nodes, items, path)


def _by_key(branches: list[dict[Any, Any]]) -> Iterable[tuple[Any, Sequence[Any]]]:
    """Each key of any branch, with what each branch has there, or None."""
    keys = list(branches[0])
    if all(list(branch) == keys for branch in branches):  # As is usual, and much quicker.
        return zip(keys, zip(*[branch.values() for branch in branches]))
    union = dict.fromkeys([key for branch in branches for key in branch])
    return [(key, [branch.get(key) for branch in branches]) for key in union]


def _copy_tree(node: Any, path: AnyPath = ()) -> Any:
    """Copy a result, with its leaves as Python numbers, strings and numpy arrays."""
    if node is None or type(node) is float:
        return node
    if _common_kind([node], path) in _LEAF_KINDS:
        return snapshot(repr(name_of(path)), node)
    items = {key: _copy_tree(child, (*path, key)) for key, child in _items_of(node).items()}
    return _rebuild([node], items, path)


def _union_example(earlier: Any, later: Any, path: AnyPath = ()) -> Any:
    """Return one result with the keys of two copied ones, or raise if they cannot be reduced.

    Only its structure matters: what can be reduced with it can be reduced with both.
    """
    if earlier is None:
        return later
    if later is None:
        return earlier
    kind = _common_kind([earlier, later], path)
    if kind == _NUMBER and path == TD_ERROR_PATH:
        return _first_row(join_td_errors([_first_row(earlier), _first_row(later)]))
    if kind in _LEAF_KINDS:
        return earlier

    union = dict(_items_of(earlier))
    later_items = _items_of(later)
    if list(union) == list(later_items) and _all_floats(union) and _all_floats(later_items):
        return earlier  # The usual stats, which need no look at each key.
    for key, child in later_items.items():
        union[key] = _union_example(union.get(key), child, (*path, key))
    return _rebuild([earlier, later], union, path)


def _first_row(td_error: Array | float) -> Array:
    return as_rows(np.asarray(td_error))[:1]


def _all_floats(items: dict[Any, Any]) -> bool:
    return set(map(type, items.values())) == {float}


def _items_of(branch: Any) -> dict[Any, Any]:
    """Return the children of a branch by key, by field name or by position."""
    if type(branch) is dict:
        return branch
    if _is_dict(branch):
        return dict(children(branch) or ())
    if isinstance(branch, Sequence):
        keys = getattr(branch, "_fields", range(len(branch)))
        return dict(zip(keys, branch))
    return {field.name: getattr(branch, field.name) for field in type(branch).__attrs_attrs__}


def _rebuild(nodes: Sequence[Any], items: dict[Any, Any], path: AnyPath) -> Any:
    """Put `items` into a dict, or into the type of the first of `nodes` that has all their keys."""
    if _is_dict(nodes[0]):
        return items
    for node in nodes:
        if list(_items_of(node)) == list(items):
            return _sequence_like(node, items)
    raise ValueError(f"{name_of(path)!r} is a tuple with other fields in a later result.")


def _sequence_like(branch: Any, items: dict[Any, Any]) -> Any:
    try:
        # `traverse` enters a node if the function returns None, and otherwise replaces it.
        top_level = tree.traverse(lambda node: None if node is branch else 0, branch)
        return tree.unflatten_as(top_level, list(items.values()))
    except TypeError:  # A type such as `range` or `torch.Size` cannot hold a mean.
        if any(isinstance(key, str) for key in items):  # A tuple would lose its fields' rules.
            raise
        return tuple(items.values())


def _common_kind(nodes: Sequence[Any], path: AnyPath) -> str:
    """The kind of all `nodes`. Raise if they differ, or are branches that lie too deep."""
    one_of_each_type = {type(node): node for node in nodes}.values()
    first, *others = dict.fromkeys([_kind(node, path) for node in one_of_each_type])
    if others:
        raise ValueError(
            f"{name_of(path)!r} is {first} in one result but {others[0]} in a later one. "
            "Give one of them another key."
        )
    if first not in _LEAF_KINDS:
        check_depth(path)
    return first


def _kind(node: Any, path: AnyPath) -> str:
    if type(node) in _KIND_OF_TYPE:
        return _KIND_OF_TYPE[type(node)]
    if _is_dict(node):
        return _DICT
    if isinstance(node, str):
        return _STRING
    if path == TD_ERROR_PATH:  # There, a list is an array.
        return _NUMBER
    # dm-tree also enters a dict's views, which are refused as leaves here.
    has_items = isinstance(node, Sequence) or hasattr(node, "__attrs_attrs__")
    if has_items and tree.is_nested(node):
        return _SEQUENCE
    return _NUMBER


def _is_dict(node: Any) -> bool:
    """Mappings, and dataclasses: dm-tree does not know those, so one comes back as a dict."""
    return isinstance(node, Mapping) or (is_dataclass(node) and children(node) is not None)
