"""The op table: every op by its public name."""

from dlbridge.kernels import functions
from dlbridge.kernels.ops import copying
from dlbridge.kernels.ops import elementwise as elementwise_table
from dlbridge.kernels.ops.cross_entropy import CROSS_ENTROPY
from dlbridge.kernels.ops.matmul import MATMUL
from dlbridge.kernels.ops.reductions import REDUCTIONS
from dlbridge.kernels.ops.selection import SELECTION
from dlbridge.kernels.ops.softmax import SOFTMAX
from dlbridge.kernels.runtime._dispatch import Op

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
