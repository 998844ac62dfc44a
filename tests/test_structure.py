"""The source's own rules: which way imports point, where frameworks are named, and that Cython is typed."""

import io
import re
import tokenize
from pathlib import Path

import pytest
from Cython.Compiler import Nodes
from Cython.Compiler.TreeFragment import parse_from_strings
from Cython.Compiler.Visitor import TreeVisitor

from dlbridge import registry

ROOT = Path(__file__).parents[1]
KERNELS = ("runtime", "graph", "cpu", "cuda", "frontend", "ops", "user")
# A package imports only those before it. "kernels" stands for the files at the top of that folder.
LAYERS = ("", *(f"kernels.{name}" for name in KERNELS), "kernels", "interop", "benchmarks")
PUBLIC_FACE = ("bridge/__init__.py", "bridge/cli.py")
FRAMEWORKS = re.compile("|".join(set(registry.frameworks) - {"numpy"}), re.IGNORECASE)
# A stand-in's class loads with the op table, which is too late for interop to give it this method.
STAND_IN_HOOK = ("kernels/frontend/symbols.py", "__torch_function__")


def sources(*folders, suffixes=(".py", ".pyx", ".pxd")):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in sorted(paths)}


def tokens(text):
    return tokenize.generate_tokens(
        io.StringIO(text.replace("?>", ">").replace("except?", "except")).readline
    )


def module_of(path):
    return ".".join(("dlbridge", *Path(path.removeprefix("bridge/")).with_suffix("").parts))


def layer_of(module):
    within = (layer for layer in LAYERS if f"{module}.".startswith(f"dlbridge.{layer}."))
    return LAYERS.index(max(within, key=len, default=""))


def imported_by(path, text):
    """Python and Cython imports at any depth, and the module paths in strings."""
    for module, names in re.findall(r"(?m)^ *from ([\w.]+) c?import (\([^)]*\)|.*)", text):
        if module.startswith("."):
            package = module_of(path).rsplit(".", len(module) - len(module.lstrip(".")))[0]
            module = f"{package}.{module.lstrip('.')}".rstrip(".")
        yield from (f"{module}.{name}" for name in re.findall(r"\w+", re.sub(r"#.*|\bas \w+", "", names)))
    for names in re.findall(r"(?m)^ *c?import (.*)", text):
        yield from re.findall(r"[\w.]+", names)
    yield from re.findall(r"""(?:load|import_module)\(f?["'](dlbridge\.[\w.]+)""", text)


def upward_imports(files):
    modules = {module_of(path) for path in sources("bridge")} | {f"dlbridge.{name}" for name in LAYERS}
    for path, text in files.items():
        for name in imported_by(path, text):
            if name.split(".")[0] == "dlbridge":
                top = ".".join(name.split(".")[:2])
                is_public_name = top not in modules and top != "dlbridge.gpu"  # only the face has those
                rank = LAYERS.index("benchmarks") if is_public_name else layer_of(name)
                if rank > layer_of(module_of(path)):
                    yield path, name


def framework_names(files):
    """Identifiers, and strings of one word. A string with a space in it is a message."""
    for path, text in files.items():
        for token in tokens(text):
            is_word = token.type == tokenize.STRING and " " not in token.string
            if (token.type == tokenize.NAME or is_word) and FRAMEWORKS.search(token.string):
                yield path, token.string


class Untyped(TreeVisitor):
    """Collects each `def` that lacks a type. A parameter's may be a C type or an annotation."""

    def __init__(self, text):
        super().__init__()
        self.found = []
        self.visit(parse_from_strings("source", text))

    def visit_Node(self, node):
        if isinstance(node, Nodes.DefNode):
            bare = [
                each.declarator.name for each in node.args if not (each.annotation or each.base_type.name)
            ]
            bare += [each.name for each in (node.star_arg, node.starstar_arg) if each and not each.annotation]
            if set(bare) - {"self", "cls"} or node.return_type_annotation is None:
                self.found.append(node.name)
        self.visitchildren(node)


def without_face(files):
    return {path: text for path, text in files.items() if path not in PUBLIC_FACE}


def test_imports_point_one_way():
    files = without_face(sources("bridge", "kernels", "interop", "benchmarks"))
    # The declarations are the one file at the top of kernels/ that lies below the table, which fills them in.
    assert list(upward_imports(files)) == [("kernels/ops/table.py", "dlbridge.kernels.public_ops")]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("bridge/x.pxd", "from dlbridge.kernels.runtime._launch cimport (\n    Geometry,\n)"),
        ("bridge/gpu/x.pyx", "cdef f():\n    import dlbridge.interop.wrapping"),
        ("kernels/cpu/x.py", "from dlbridge.kernels import cuda"),
        ("kernels/graph/x.py", "from ..cpu import lower"),
        ("kernels/ops/x.py", "from dlbridge import to_torch"),
        ("interop/x.py", "registry.load('dlbridge.benchmarks.bench')"),
    ],
)
def test_an_upward_import_is_noticed(path, text):
    assert list(upward_imports({path: text}))


def test_the_lower_layers_name_no_framework():
    assert list(framework_names(without_face(sources("bridge", "kernels")))) == [STAND_IN_HOOK]


def test_every_cython_def_has_types():
    files = sources("bridge", "kernels", "interop", suffixes=(".pyx",))
    assert files
    assert [(path, name) for path, text in files.items() for name in Untyped(text).found] == []


@pytest.mark.parametrize("header", ["f(int x)", "f(x) -> int", "f(*x) -> int", "f(int x, *, y=1) -> int"])
def test_a_missing_type_is_noticed(header):
    assert Untyped(f"def {header}:\n    pass\n").found == ["f"]
