"""Run this to rewrite kernels/public_ops.py and its stub from the op table."""

import textwrap
from pathlib import Path

from dlbridge.kernels.ops.table import OPS

KERNELS = Path(__file__).parents[2] / "kernels"
HEADER = "# Generated from the op table by `make generate`.\n# fmt: off\n"


class Text(str):
    __repr__ = str.__str__


def generated_files():
    quoted = textwrap.fill(" ".join(f'"{name}",' for name in sorted(OPS)), 104)
    names = f"__all__ = [\n{textwrap.indent(quoted, '    ')}\n]\n"
    stubs = ""
    for name, op in sorted(OPS.items()):
        typed = [each.replace(annotation=Text("Any")) for each in op.__signature__.parameters.values()]
        stubs += f"def {name}{op.__signature__.replace(parameters=typed)} -> Any: ...\n"
    return {
        KERNELS / "public_ops.py": (
            f'{HEADER}"""The public ops, declared without importing the table that defines them."""\n\n'
            f"from dlbridge.kernels.runtime._dispatch import Op\n\n{names}"
            "globals().update({name: Op(name) for name in __all__})\n"
        ),
        KERNELS / "public_ops.pyi": f"{HEADER}from typing import Any\n\n{names}\n{stubs}",
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
