import importlib
import os
import platform
import sys

from benchmarks.figures import print_row

# These run the same job through onceward and through a peer, or with no guard.
COMPARISONS = (
    *("asgi_redis", "asgi_sql", "wsgi_redis", "decorators", "atomic_postgres", "workflows"),
    *("consume_redis", "consume_kafka", "consume_concurrently", "process_kafka", "celery_tasks"),
    *("lock_redis", "sql_helpers", "contention", "config_etcd"),
)
# These show how onceward behaves at another size or through a fault, and have no ratios.
MEASUREMENTS = (
    *("round_trips", "upload_memory", "body_cost", "many_keys", "key_search", "message_latency"),
    *("backlog", "config_scale", "config_files", "outage", "failover", "startup"),
)
BENCHMARKS = (*COMPARISONS, *MEASUREMENTS)

# A word such as backlog:held names one function of a part, to run in place of all its figures.
chosen = [word.partition(":")[::2] for word in sys.argv[1:] or BENCHMARKS]
if strangers := {name for name, _ in chosen} - set(BENCHMARKS):
    sys.exit(f"There is no benchmark {strangers.pop()}: choose from {', '.join(BENCHMARKS)}")
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores\n")
print_row("", "onceward", "beside", "its figure", "ratio")
print_row("---", "---:", "---", "---:", "---:")
for name, function in chosen:
    benchmark = importlib.import_module(f"benchmarks.{name}")
    print_row(f"**{benchmark.TITLE}** (`{name}`)", *[""] * 4)
    for figure in getattr(benchmark, function or "figures")():
        figure.is_alike &= name in COMPARISONS
        print_row(*figure.cells())
