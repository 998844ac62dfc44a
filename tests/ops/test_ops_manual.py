"""docs/ops.md lists the ops as they are. Run this file to regenerate its table."""

import re
from pathlib import Path

import numpy as np

import dlbridge as db
from dlbridge.kernels.ops.table import FAMILIES

MANUAL = Path(__file__).parents[2] / "docs" / "ops.md"
GENERATED = re.compile(r"(?s)(?<=test_ops_manual.py -->\n).*(?=<!-- End of the generated part -->)")
KINDS = {"b": "bool", "i": "int32", "f": "float32", "c": "complex64"}
OTHER_ARGUMENTS = {
    "condition": np.ones(1, bool),
    "dtype": "complex64",
    "fill_value": True,
    "labels": np.zeros((), int),
}


def takes(definition, dtype):
    required = [name for name, each in definition.signature.parameters.items() if each.default is each.empty]
    arguments = OTHER_ARGUMENTS | {"arrays": [np.ones(1, dtype)]}
    try:
        getattr(db, definition.name)(*(arguments.get(name, np.ones(1, dtype)) for name in required))
    except TypeError:
        return False
    return True


def table():
    lines = []
    for family, definitions in FAMILIES.items():
        lines += ["", f"### {family}", "", "| Op | Takes | Gradient | Result |", "|---|---|---|---|"]
        for each in definitions:
            kinds = " ".join(letter for letter, dtype in KINDS.items() if takes(each, dtype))
            summary = re.sub(r"([|*<~])", r"\\\1", each.summary)
            lines.append(
                f"| `{each.name}{each.signature}` | {kinds} | {'yes' * bool(each.gradient)} | {summary} |"
            )
    return "\n".join([*lines, "", ""])


def test_the_table_is_current():
    assert GENERATED.search(MANUAL.read_text("utf-8"))[0] == table(), f"run python {__file__}"


def test_the_manual_and_ops_name_every_op_that_can_be_imported():
    exported = sorted(name for name in db.__all__ if type(getattr(db, name)) is type(db.add))
    documented = sorted(re.findall(r"(?m)^\| `(\w+)\(", GENERATED.search(MANUAL.read_text("utf-8"))[0]))
    assert documented == exported == db.ops()


if __name__ == "__main__":
    MANUAL.write_text(GENERATED.sub(lambda _: table(), MANUAL.read_text("utf-8")), "utf-8")
