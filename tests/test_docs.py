"""The manual's Python blocks run, each page in order and in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import dlbridge as db

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_GPU = "# Needs a GPU."


def blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))


def run(codes):
    program = "\n".join(codes)
    if "import array_api_strict" in program:
        pytest.importorskip("array_api_strict")
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_blocks_that_need_no_gpu(page):
    run(code for code in blocks(page) if not code.startswith(NEEDS_GPU))


@pytest.mark.device_only
@pytest.mark.parametrize(
    "page", [page for page in PAGES if NEEDS_GPU in "".join(blocks(page))], ids=lambda page: page.name
)
def test_all_blocks(cuda, page):
    run(blocks(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]+))?\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_names_everything():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in {*db.__all__} - {*db.ops()} if not re.search(rf"`{name}\b", reference)] == []
