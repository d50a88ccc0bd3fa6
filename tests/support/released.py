"""A released version of onceward, taken from git's history and run in processes of its own."""

import compileall
import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
COMMITS = {"0.5.0": "6f9507f"}

_CALL = """
import importlib, json, sys
module, name, args = sys.argv[1:]
print(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(args))))
"""


class MissingHistory(Exception):
    pass


class Released:
    def __init__(self, version, folder):
        command = ["git", "-C", ROOT, "archive", f"{COMMITS[version]}:src"]
        archive = subprocess.run(command, capture_output=True)
        if archive.returncode:
            raise MissingHistory(f"{version} is not in this clone: run git fetch --unshallow")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
            source.extractall(folder, filter="data")
        compileall.compile_dir(folder, quiet=1)  # once, even under PYTHONDONTWRITEBYTECODE
        # This hides the installed version's entry points, which the release does not have.
        (about := folder / f"onceward-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: onceward\nVersion: {version}\n")
        self.variables = {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
        assert self.python("-c", "import onceward; print(onceward.__file__)").startswith(
            str(folder)
        )

    def python(self, *words, **environment):
        """Run Python with the release as `onceward`, and return what it printed."""
        ended = subprocess.run(
            [sys.executable, *map(str, words)],
            env=os.environ | self.variables | environment,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def call(self, function, *args):
        """Call a function whose module imports only documented names. Values travel as JSON."""
        printed = self.python("-c", _CALL, function.__module__, function.__name__, json.dumps(args))
        return json.loads(printed.splitlines()[-1])

    @contextlib.contextmanager
    def command(self, *words, **environment):
        """Keep a command such as `onceward center` running."""
        line = [sys.executable, "-m", "onceward", *map(str, words)]
        with subprocess.Popen(line, env=os.environ | self.variables | environment) as process:
            try:
                yield process
            finally:
                process.kill()
