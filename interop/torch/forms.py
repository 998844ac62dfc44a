"""A call's arguments as a graph holds them: arrays, integers, reals, and a literal that says where each goes.

Dynamo traces `flatten` and `unflatten`. Saved programs hold these forms, so a tag keeps its meaning.
"""

import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dlbridge._device import as_device
from dlbridge._dtype import as_dtype
from dlbridge.calls import Spec
from dlbridge.containers import arrays_in
from dlbridge.interop.torch.naming import entry_of
from dlbridge.interop.wrapping import Wrapped
from dlbridge.registry import release

Form = Any
# An older Dynamo can neither list an object's attributes nor pass one to a constant function.
SEES_OBJECTS = release(torch.__version__) >= [2, 13]


class Leaves:
    """`constant` gives the form of any other value. `opens_records` is for dataclasses that hold arrays."""

    def __init__(self, constant: Callable[[Any], Form], opens_records: bool) -> None:
        self.constant, self.opens_records = constant, opens_records
        self.arrays: list[Any] = []
        self.integers: list[Any] = []
        self.reals: list[Any] = []


def flatten(value: Any, leaves: Leaves) -> Form:
    kind = type(value)
    if isinstance(value, (torch.Tensor, np.ndarray, Spec)):
        leaves.arrays.append(value)
        return "array"
    if kind is torch.SymInt or (kind is int and -(2**63) <= value < 2**63):
        leaves.integers.append(value)
        return "int"
    if kind in (float, torch.SymFloat):
        leaves.reals.append(value)
        return "float"
    if kind in (bool, torch.SymBool):
        return True if value else False  # noqa: SIM210 (Dynamo would keep bool(value) symbolic)
    if kind in (tuple, list):
        return ("tuple" if kind is tuple else "list", *[flatten(each, leaves) for each in value])
    if kind is dict:
        keys = tuple([leaves.constant(key) for key in value])
        return ("dict", keys, *[flatten(each, leaves) for each in value.values()])
    if value is None:
        return None
    members = _members(value) if leaves.opens_records else None
    if members is not None and _holds_an_array(members):
        parts = [members, others] if (others := _other_attributes(value, members)) else [members]
        return ("record", leaves.constant(kind), *[flatten(each, leaves) for each in parts])
    return leaves.constant(value)


def _members(value: Any) -> Any:
    """What `_record` makes such a value from again, if there is something."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(value)
    if type(value) is OrderedDict:
        return dict(value.items())
    if (
        not isinstance(value, (type, dict, UserDict))  # a mapping may look its attributes up as keys
        and hasattr(value, "__dataclass_fields__")
        and not hasattr(value, "__post_init__")
    ):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _other_attributes(value: Any, members: Any) -> dict[str, Any]:
    if not SEES_OBJECTS or type(value) is OrderedDict:  # whose __dict__ Dynamo 2.16 cannot trace
        return {}
    fields = () if isinstance(value, tuple) else members
    return {name: each for name, each in getattr(value, "__dict__", {}).items() if name not in fields}


def _record(kind: Any, members: Any, others: dict[str, Any] | None = None) -> Any:
    if kind is OrderedDict:
        return OrderedDict(members)
    record = kind(*members) if isinstance(members, list) else kind(**members)
    for name, each in (others or {}).items():
        record.__dict__[name] = each
    return record


def _holds_an_array(members: Any) -> bool:
    trial = Leaves(lambda _: None, True)
    flatten(members, trial)
    return len(trial.arrays) > 0


def constant_form(function: Any, value: Any) -> Form:
    """A table op's settings are spelled out, so that they outlast the process. Other objects are kept."""
    entry = entry_of(function)
    if entry.is_in_table:
        value = _spelled(value)
    if type(value) in (str, int):
        return ("literal", value)
    if type(value) in (float, complex):
        return (type(value).__name__, repr(value))
    if value is None or type(value) is bool:
        return value
    if arrays_in(value, getattr(function, "opens", None)):
        raise TypeError(
            f"a graph cannot pass a {type(value).__module__.partition('.')[0]} {type(value).__name__} to "
            f"{entry.title}; pass torch tensors, alone or in tuples, lists and dicts"
        )
    if isinstance(function, Wrapped):
        function.check_integers(value)
    return ("kept", entry.keep(value))


def kept_in(function: Any, form: Form) -> dict[str, object]:
    return {key: value for key, value in entry_of(function).kept.items() if key in repr(form)}


def _spelled(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if not isinstance(value, str | int | float | complex):
        for parse in (as_dtype, as_device):
            try:
                return str(parse(value))
            except (TypeError, ValueError):
                pass
    return value


def unflatten(form: Form, sources: dict[str, Iterator[Any]], kept: Callable[[str], Any]) -> Any:
    """`sources` has the leaves, under "array", "int" and "float"."""
    if not isinstance(form, tuple):
        return next(sources[form]) if isinstance(form, str) else form
    tag = form[0]
    if tag == "tuple":
        return tuple(_each(form[1:], sources, kept))
    if tag == "list":
        return _each(form[1:], sources, kept)
    if tag == "dict":
        return dict(zip(_each(form[1], sources, kept), _each(form[2:], sources, kept)))  # noqa: B905
    if tag == "record":
        return _record(*_each(form[1:], sources, kept))
    if tag == "kept":
        return kept(form[1])
    return form[1] if tag == "literal" else float(form[1]) if tag == "float" else complex(form[1])


def _each(forms: Sequence[Form], sources: dict[str, Iterator[Any]], kept: Callable[[str], Any]) -> list[Any]:
    return [unflatten(form, sources, kept) for form in forms]
