"""The op table: every op by its public name."""

from dlbridge.kernels import copying, elementwise_table, functions
from dlbridge.kernels._dispatch import Op
from dlbridge.kernels.cross_entropy import CROSS_ENTROPY
from dlbridge.kernels.matmul import MATMUL
from dlbridge.kernels.reductions import REDUCTIONS
from dlbridge.kernels.selection import SELECTION
from dlbridge.kernels.softmax import SOFTMAX

FAMILIES = {
    "Arithmetic": elementwise_table.ARITHMETIC,
    "Rounding": elementwise_table.ROUNDING,
    "Exponential": elementwise_table.EXPONENTIAL,
    "Trigonometric": elementwise_table.TRIGONOMETRIC,
    "Comparison": elementwise_table.COMPARISON,
    "Logical and bitwise": elementwise_table.LOGICAL,
    "Selection": SELECTION,
    "Copying and filling": copying.COPYING,
    "Reductions": REDUCTIONS,
    "Linear algebra": (MATMUL,),
    "Neural networks": (*elementwise_table.ACTIVATIONS, *SOFTMAX, CROSS_ENTROPY),
}
OPS: dict[str, Op] = {
    definition.name: definition.op(vars(functions).get(definition.name))
    for family in FAMILIES.values()
    for definition in family
}

# Slice assignment; not a public name.
assign = copying.ASSIGN.op()
