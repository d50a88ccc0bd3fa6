import os
import platform
import sys

from benchmarks import asgi_redis, atomic_postgres, many_keys, outage, upload_memory, wsgi_redis

BENCHMARKS = {
    module.__name__.rpartition(".")[2]: module
    for module in (asgi_redis, wsgi_redis, atomic_postgres, upload_memory, many_keys, outage)
}

if strangers := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"There is no benchmark {strangers.pop()}: choose from {', '.join(BENCHMARKS)}")
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n{BENCHMARKS[name].__doc__}\n")
    BENCHMARKS[name].main()
