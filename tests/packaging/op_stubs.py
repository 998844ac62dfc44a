"""Run this to rewrite kernels/public_ops.py and its stub from the op table."""

import textwrap
from inspect import Parameter
from pathlib import Path

from dlbridge.kernels.ops.table import OPS

KERNELS = Path(__file__).parents[2] / "kernels"
HEADER = "# Generated from the op table by `make generate`.\n# fmt: off\n"
PRELUDE = """# mypy: disable-error-code=overload-overlap
# pyright: reportOverlappingOverload=false
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from numpy import generic
from numpy.typing import NDArray

from dlbridge._tensor import Tensor
from dlbridge._typing import Column

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_Out = TypeVar("_Out", bound=_Array[Any] | Sequence[Any])
_Number: TypeAlias = complex | generic

# An op gives the type that the array's own operators give, which for a torch Parameter is Tensor.
class _Array(Protocol[_T_co]):
    @property
    def shape(self) -> Any: ...
    def __neg__(self) -> _T_co: ...
"""
RESULT_TYPES = {"NDArray[Any]": "NDArray[Any]", "Column": "Tensor", "_Array[_T]": "_T"}


class Text(str):
    __repr__ = str.__str__


def overloads(op):
    """The result is `out`, or else of the type of the first operand that is an array."""

    def overload(returns, **types):
        typed = [
            each.replace(
                annotation=Text(types.get(name, "Any")),
                default=each.empty if types.get(name) == "_Out" else each.default,
            )
            for name, each in op.__signature__.parameters.items()
        ]
        signature = op.__signature__.replace(
            parameters=[Parameter("self", Parameter.POSITIONAL_ONLY), *typed]
        )
        return f"    @overload\n    def __call__{signature} -> {returns}: ...\n"

    yield overload("_Out", out="_Out")
    form = "Sequence[{}]" if op.definition.variadic else "{}"
    for position in reversed(range(1 + (op.operands[:2] == ("x1", "x2")))):
        numbers = dict.fromkeys(op.operands[:position], "_Number")
        for given, returns in RESULT_TYPES.items():
            yield overload(returns, out="None", **numbers, **{op.operands[position]: form.format(given)})
    yield overload("Any")


def generated_files():
    quoted = textwrap.fill(" ".join(f'"{name}",' for name in sorted(OPS)), 104)
    names = f"__all__ = [\n{textwrap.indent(quoted, '    ')}\n]\n"
    classes = {}
    for name, op in sorted(OPS.items()):
        classes.setdefault("".join(overloads(op)), []).append(name)
    stubs = "".join(
        f"\nclass _Op{number}(Protocol):\n{body}\n" + "".join(f"{name}: _Op{number}\n" for name in members)
        for number, (body, members) in enumerate(classes.items(), 1)
    )
    return {
        KERNELS / "public_ops.py": (
            f'{HEADER}"""The public ops, declared without importing the table that defines them."""\n\n'
            f"from dlbridge.kernels.runtime._dispatch import Op\n\n{names}"
            "globals().update({name: Op(name) for name in __all__})\n"
        ),
        KERNELS / "public_ops.pyi": f"{HEADER}{PRELUDE}\n{names}{stubs}",
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
