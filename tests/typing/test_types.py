"""The public API's types, as a user's type checker sees them."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent


def test_mypy_accepts_right_calls_and_rejects_wrong_ones():
    # These are the options and the folder of `make lint`, so that mypy reuses that run's cache.
    # --strict includes --warn-unused-ignores, which fails if a wrong call is accepted.
    command = sys.executable, "-m", "mypy", "--strict", "tests/typing/sample.py"
    environment = os.environ | {"MYPYPATH": "src"}
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
