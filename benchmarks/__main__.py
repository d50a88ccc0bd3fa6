import importlib
import os
import platform
import sys

from benchmarks.figures import draw, print_row

# Those that have a rival, and so a place in the chart, come first.
CHARTED = (
    *("asgi_redis", "wsgi_redis", "decorators", "atomic_postgres", "workflows", "lock_redis"),
    *("consume_redis", "consume_kafka", "consume_concurrently", "process_kafka", "config_etcd"),
)
BENCHMARKS = (
    *CHARTED,
    *(
        "celery_tasks",
        "round_trips",
        "sql_helpers",
        "contention",
        "outage",
        "upload_memory",
        "body_cost",
        "many_keys",
        "key_search",
    ),
    *("message_latency", "backlog", "config_scale", "config_files", "failover", "startup"),
)

# A word such as backlog:held names one function of a part, to run in place of all its figures.
chosen = [word.partition(":")[::2] for word in sys.argv[1:] or BENCHMARKS]
if strangers := {name for name, _ in chosen} - set(BENCHMARKS):
    sys.exit(f"There is no benchmark {strangers.pop()}: choose from {', '.join(BENCHMARKS)}")
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores\n")
print_row("", "onceward", "beside", "its figure", "ratio", "target")
print_row("---", "---:", "---", "---:", "---:", "---")
charted = []
for name, function in chosen:
    benchmark = importlib.import_module(f"benchmarks.{name}")
    print_row(f"**{benchmark.TITLE}** (`{name}`)", *[""] * 5)
    for figure in getattr(benchmark, function or "figures")():
        print_row(*figure.cells())
        charted += [figure] * (name in CHARTED)
if not sys.argv[1:]:
    draw(charted)
