"""Run this to rewrite kernels/functions.pyi from the op table."""

from pathlib import Path

from dlbridge.kernels.operations import OPS

STUB = Path(__file__).parents[2] / "kernels" / "functions.pyi"


class Text(str):
    __repr__ = str.__str__


def stub_text():
    lines = ["# Generated from the op table by `make generate`.", "# fmt: off", "from typing import Any", ""]
    for name, op in sorted(OPS.items()):
        typed = [each.replace(annotation=Text("Any")) for each in op.__signature__.parameters.values()]
        lines.append(f"def {name}{op.__signature__.replace(parameters=typed)} -> Any: ...")
    return "\n".join([*lines, "", "__all__ = [", *(f'    "{name}",' for name in sorted(OPS)), "]", ""])


if __name__ == "__main__":
    STUB.write_text(stub_text())
