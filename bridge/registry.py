"""How a lower layer reaches a higher one: by name, imported on first need."""

import importlib
import sys
from typing import Any, NamedTuple


class Framework(NamedTuple):
    adapter: str  # "module:attribute" of the adapter's class
    packages: tuple[str, ...]  # the top-level packages that define its array types
    distribution: str  # what to install
    has_streams: bool = False


def load(path: str) -> Any:
    module, _, attribute = path.partition(":")
    imported = importlib.import_module(module)
    return getattr(imported, attribute) if attribute else imported


def is_importable(function: Any) -> bool:
    """Whether pickle would find this very object under its module and name."""
    found = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is function


class Services(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        self[name] = load(service_paths[name])
        return self[name]


# The package's __init__ fills these two.
frameworks: dict[str, Framework] = {}
service_paths: dict[str, str] = {}

services = Services()
