"""For tests of what happens on import, at exit, or where the failure would be an abort."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run_script(source, **environment):
    """Run Python source with this folder's helpers importable. It must exit with 0 and leave no traceback."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    assert "Traceback" not in finished.stderr, finished.stderr
    return finished.stdout
