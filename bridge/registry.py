"""How a lower layer reaches a higher one: by name, imported on first need."""

import functools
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


@functools.cache
def plugins() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="dlbridge.adapters")}


def load_adapter(name: str) -> Any:
    if name in frameworks:
        try:
            adapter = load(frameworks[name].adapter)()
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            raise ModuleNotFoundError(
                f"{name} is not installed; `pip install {frameworks[name].distribution}`", name=name
            ) from None
    elif name in plugins():
        adapter = plugins()[name].load()()
    else:
        known = sorted({*frameworks, *plugins(), *adapters})
        raise ValueError(f"unknown framework {name!r}; the known ones are {', '.join(known)}")
    return adapters.setdefault(name, adapter)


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


adapters: dict[str, Any] = {}  # those that are loaded or registered, by name
# The package's __init__ fills these two.
frameworks: dict[str, Framework] = {}
service_paths: dict[str, str] = {}

services = Services()
