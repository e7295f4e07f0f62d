"""Notice rules that are nested like the data. They match a dict, and so none of its leaves."""

from collections.abc import Collection, Iterable

from rlmetrics._engine.rules import NONE, NUMBER, Key, compile_pattern, has_wildcard
from rlmetrics._reduction.rules import Rule, Rules
from rlmetrics.trees import Path, name_of


def advice_on_rules(rules: Rules, keys: Collection[Key]) -> dict[str, str]:
    """For each pattern that misses the leaves of a result with these keys, what to write."""
    patterns = [pattern for pattern in rules.given if not has_wildcard(pattern)]
    dicts = _dicts_with_defaults(rules, keys) if patterns else {}
    advice = {}
    for pattern in patterns:
        matches = compile_pattern(pattern).fullmatch
        missed = [path for name, paths in dicts.items() if matches(name) for path in paths]
        if missed and not any(matches(key.name) for key in keys if key.kind != NONE):
            advice[pattern] = _advice(pattern, rules.given[pattern], missed)
    return advice


def _dicts_with_defaults(rules: Rules, keys: Iterable[Key]) -> dict[str, list[Path]]:
    """By the name of each nested dict, the paths inside it of the leaves with a default rule."""
    dicts: dict[str, list[Path]] = {}
    for key in keys:
        if key.kind == NUMBER and len(key.path) > 1 and rules.gives_default(key.path):
            for depth in range(1, len(key.path)):
                dicts.setdefault(name_of(key.path[:depth]), []).append(key.path[depth:])
    return dicts


def _advice(pattern: str, rule: Rule, missed: list[Path]) -> str:
    # The names of a rule that is a dict were meant as keys if the data has them, else as views.
    names = list(rule) if isinstance(rule, dict) else []
    leaves = {name_of(path) for path in missed}
    better = [f"{pattern}/{name}" for name in names if name in leaves]
    if not better:
        better = [f"{pattern}/**"]
    return (
        f"The pattern {pattern!r} matches a dict but no leaf, so its key {name_of(missed[0])!r} "
        f"got a default rule. A pattern names leaves: write {' and '.join(map(repr, better))}."
    )
