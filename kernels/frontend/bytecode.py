"""What a function's bytecode says that it reads."""

import dis
import enum
import functools
import itertools
from types import CodeType
from typing import NamedTuple

_HASHING = ("BUILD_SET", "BUILD_MAP", "SET_ADD", "MAP_ADD")
_OF_NUMPYS_DTYPE = frozenset(("char", "isnative", "type"))


class Scope(enum.Enum):
    GLOBAL = enum.auto()  # or a builtin
    LOCAL = enum.auto()  # or of a closure


class Scan(NamedTuple):
    loads: tuple[tuple[Scope, str, tuple[str, ...]], ...]  # each variable, with the attributes taken of it
    names: frozenset[str]  # what could be an attribute's name, for getattr too
    imports: bool
    compares_identity: bool  # with `is`, other than to a constant, or through a set or a dict
    asks_numpys_dtype: bool  # it reads what only NumPy's dtypes have, or `kind` beside NumPy's letters for it


@functools.lru_cache(1024)
def scan(code: CodeType) -> Scan:
    """Nested code is included."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    loads: list[tuple[Scope, str, tuple[str, ...]]] = []
    for position, instruction in enumerate(instructions):
        opname, argument = instruction.opname, instruction.argval
        scope = Scope.GLOBAL if opname in ("LOAD_GLOBAL", "LOAD_NAME") else Scope.LOCAL
        if scope is Scope.GLOBAL or "LOAD_FAST" in opname or "DEREF" in opname:
            following = map(instructions.__getitem__, range(position + 1, len(instructions)))
            attributes = tuple(each.argval for each in itertools.takewhile(_takes_attribute, following))
            *earlier, last = argument if isinstance(argument, tuple) else (argument,)  # 3.13 pairs loads
            loads += [*((scope, name, ()) for name in earlier), (scope, last, attributes)]
    nested = [scan(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    compares_identity = any(
        each.opname in _HASHING or (each.opname == "IS_OP" and before.opname != "LOAD_CONST")
        for before, each in itertools.pairwise(instructions)
    )
    asks_numpys_dtype = "dtype" in code.co_names and (
        not _OF_NUMPYS_DTYPE.isdisjoint(code.co_names)
        or ("kind" in code.co_names and any(map(_has_kind_letters, code.co_consts)))
    )
    return Scan(
        tuple(dict.fromkeys(itertools.chain(loads, *(each.loads for each in nested)))),
        frozenset(code.co_names).union(
            (each for each in code.co_consts if type(each) is str), *(each.names for each in nested)
        ),
        any(each.opname == "IMPORT_NAME" for each in instructions) or any(each.imports for each in nested),
        compares_identity or any(each.compares_identity for each in nested),
        asks_numpys_dtype or any(each.asks_numpys_dtype for each in nested),
    )


def _has_kind_letters(constant: object) -> bool:
    if isinstance(constant, tuple | frozenset):
        return any(map(_has_kind_letters, constant))
    return isinstance(constant, str) and constant != "" and set(constant) <= set("biufc")


def _takes_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and not instruction.is_jump_target
