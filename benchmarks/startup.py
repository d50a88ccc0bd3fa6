"""How long `onceward --help` takes, beside a Python that does nothing."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.harness import Samples

TITLE = "The start of the command, ms"
COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "onceward --help": [Path(sys.executable).with_name("onceward"), "--help"],
}


def figures():
    samples = Samples()
    for _ in range(21):
        for name, command in COMMANDS.items():
            began = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            samples.add(name, value=(time.perf_counter() - began) * 1000)
    bare, ours = map(samples.median, COMMANDS)
    yield Figure("`onceward --help`", ours, "an idle Python", bare, is_cost=True)
