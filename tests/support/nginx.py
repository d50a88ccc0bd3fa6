"""A real nginx with the config in the docs, which has TLS and a path prefix."""

import subprocess

from tests.support.servers import certificate, end_daemon, free_port
from tests.test_docs import ROOT, blocks


def in_front_of(edge, nginx, centers):
    """Return the proxy's URL and its certificate."""
    port, pem = free_port(), certificate(edge.folder)
    (proxy,) = blocks(ROOT / "docs/how-to/config-center.md", "nginx")
    for usual, ours in {8750: centers[0].port, 8751: centers[1].port}.items():
        proxy = proxy.replace(f":{usual};", f":{ours};")
    proxy = proxy.replace("listen 8443", f"listen 127.0.0.1:{port}")
    basics = "pid nginx.pid; events {} http { access_log off; client_body_buffer_size 1m;"
    (edge.folder / "nginx.conf").write_text(f"{basics} {proxy} }}")
    edge.stack.callback(end_daemon, edge.folder / "nginx.pid")
    subprocess.run([nginx, "-e", "stderr", "-p", edge.folder, "-c", "nginx.conf"], check=True)
    return f"https://127.0.0.1:{port}/onceward", pem
