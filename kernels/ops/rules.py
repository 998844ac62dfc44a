"""How an entry of the elementwise table becomes an op: its dtype rule, and the node that it builds."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from dlbridge._dtype import DType
from dlbridge.kernels.frontend.definition import Definition, positional_signature
from dlbridge.kernels.frontend.derivatives import Derivative, gradient_rule, selecting
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.casting import cast
from dlbridge.kernels.graph.nodes import Function, Node, Number, Value

INTEGERS = ("int", "uint")
REALS = (*INTEGERS, "float")
NUMBERS = (*REALS, "complex")
_PYTHONS = {"float": promotion.FLOAT64, "complex": promotion.COMPLEX128}


class Rule(NamedTuple):
    """Which dtypes an op takes, computes in and returns."""

    kinds: tuple[str, ...]  # of the operands' common dtype
    # "floating" turns bool and integers into float32. "stored" does not even widen the half types.
    computes: Literal["common", "floating", "bool", "stored"] = "common"
    returns: Literal["computed", "real", "bool"] = "computed"
    copies_integers: bool = False  # they are their own result
    selects: bool = False  # the result is one of the operands

    def common_dtype(self, name: str, values: tuple[Value, ...]) -> DType:
        dtype = graph.common_dtype(values)
        if dtype.kind not in self.kinds:
            raise TypeError(
                f"{name} is not defined for {dtype}, only for {', '.join(self.kinds)} dtypes; "
                "convert the operands with astype"
            )
        if self.computes == "bool":
            return promotion.BOOL
        return promotion.floating_dtype(dtype) if self.computes == "floating" else dtype

    def result_dtype(self, dtype: DType) -> DType:
        return {"computed": dtype, "real": promotion.real_dtype(dtype), "bool": promotion.BOOL}[self.returns]


ANY = Rule(("bool", *NUMBERS))
ORDERED = Rule(("bool", *REALS))
REAL_FLOATING = ORDERED._replace(computes="floating")


def entry(
    name: str,
    summary: str,
    rule: Rule,
    cuda: str,
    cpu: np.ufunc | str,
    *derivatives: Derivative | None,
    special: Mapping[str, Function] | None = None,
) -> Definition:
    """An op of the operands that `cuda` mentions. `special` replaces the function for some dtype kinds."""

    def build(*values: Value) -> Node:
        dtype = rule.common_dtype(name, values)
        if rule.returns == "bool" and dtype.kind in _PYTHONS and all(isinstance(v, Number) for v in values):
            dtype = _PYTHONS[dtype.kind]  # no array's precision is there to be matched
        if rule.copies_integers and promotion.is_integer(dtype):
            return cast(values[0], dtype)
        loop = dtype if rule.computes == "stored" else promotion.compute_dtype(dtype)
        if rule.returns == "bool" and dtype is not loop:
            # A float16 that was set to 0.1 must equal 0.1.
            values = tuple(cast(value, dtype) if isinstance(value, Number) else value for value in values)
        function = (special or {}).get(dtype.kind, Function(cuda, cpu))
        loops = [loop] * len(values) + [rule.result_dtype(loop)]
        return graph.apply(function, values, loops, rule.result_dtype(dtype))

    operands = ("x1", "x2") if "{1}" in cuda else ("x",)
    gradient = gradient_rule(*derivatives) if derivatives else None
    gradient = selecting(gradient) if gradient and rule.selects else gradient
    return Definition(name, summary, positional_signature(operands), operands, build, gradient)
