import argparse
import sys
import tempfile
from collections import Counter

from drill.run import run

parser = argparse.ArgumentParser("python -m drill", description="Run one shop under faults.")
parser.add_argument("--orders", type=int, default=100_000)
parser.add_argument("--kills", type=int, default=200, help="at random moments; others are aimed")
parser.add_argument("--guard", choices=["onceward", "none", "classic"], default="onceward")
parser.add_argument("--broker", choices=["rabbitmq", "redis", "kafka"], default="rabbitmq")
parser.add_argument("--seed", type=int, default=1)
options, folder = vars(parser.parse_args()), tempfile.mkdtemp(prefix="onceward-drill-")
print(f"The books and logs go to {folder}", flush=True)
result = run(folder, say=lambda line: print(line, flush=True), **options)
for fact, number in result.facts.items():
    print(f"{fact}: {number:,}")
for kind, what in result.violations[:10]:
    print(f"{kind}: {what}")
kinds = Counter(kind for kind, _ in result.violations)
print(
    f"violations: {kinds.total()}", *(f"{count} {kind}" for kind, count in kinds.items()), sep=", "
)
sys.exit(bool(kinds))
