"""What the whole package stands on, and how its public names load at their first use."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def load_on_first_use(
    package: str, exports: Mapping[str, Sequence[str]] = {}
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return the `__getattr__` and `__dir__` of a package that exports these names by module."""
    home_of = {name: module for module, names in exports.items() for name in names}
    namespace = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name in home_of:
            module = importlib.import_module(f"{package}.{home_of[name]}")
            namespace[name] = getattr(module, name)
            return namespace[name]
        if name.isidentifier() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    def list_names() -> list[str]:
        return sorted({*namespace, *home_of})

    return load, list_names
