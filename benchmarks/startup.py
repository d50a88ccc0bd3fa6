"""How long `onceward --help` takes, beside a Python that does nothing."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import Samples, print_table

COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "onceward --help": [Path(sys.executable).with_name("onceward"), "--help"],
}


def main():
    samples = Samples()
    for _ in range(21):
        for name, command in COMMANDS.items():
            began = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            samples.add(name, value=(time.perf_counter() - began) * 1000)
    bare, ours = map(samples.median, COMMANDS)
    verdict = f"{ours:.0f} (target under 300{'' if ours < 300 else ', MISSED'})"
    print_table([f"{name}, ms" for name in COMMANDS], [[bare, verdict]])
