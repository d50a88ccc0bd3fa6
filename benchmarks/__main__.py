import importlib
import os
import platform
import sys

BENCHMARKS = (
    "asgi_redis",
    "wsgi_redis",
    "atomic_postgres",
    "decorators",
    "upload_memory",
    "many_keys",
    "outage",
    "sql_helpers",
    "lock_redis",
    "contention",
    "consume_redis",
    "message_latency",
    "backlog",
    "config_etcd",
    "config_scale",
    "failover",
    "startup",
)

if strangers := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"There is no benchmark {strangers.pop()}: choose from {', '.join(BENCHMARKS)}")
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
for name in sys.argv[1:] or BENCHMARKS:
    benchmark = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{benchmark.__doc__}\n")
    benchmark.main()
