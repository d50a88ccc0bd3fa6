"""The client certificate that a server has seen, when it serves TLS itself."""

import ssl
from collections.abc import Mapping
from typing import Any

# As mod_ssl, uWSGI and Werkzeug name them. A client cannot set these: its headers get HTTP_.
_VARIABLES = (
    "SSL_CLIENT_CERT",
    "SSL_CLIENT_S_DN",
    "SSL_CLIENT_S_DN_CN",
    "SSL_CLIENT_I_DN",
    "SSL_CLIENT_M_SERIAL",
    "HTTPS_CC",
    "HTTPS_DN",
)


def in_scope(scope: Mapping[str, Any]) -> bytes:
    """From ASGI's TLS extension. Empty if there is none."""
    if not (tls := (scope.get("extensions") or {}).get("tls")):
        return b""
    leaf = next(iter(tls.get("client_cert_chain") or ()), None)
    return str(leaf or tls.get("client_cert_name") or "").encode()


def in_environ(environ: Mapping[str, Any]) -> bytes:
    """Empty if there is none."""
    if isinstance(socket := environ.get("gunicorn.socket"), ssl.SSLSocket):
        return socket.getpeercert(binary_form=True) or b""
    known = [(name, environ[name]) for name in _VARIABLES if environ.get(name)]
    return ascii(known).encode() if known else b""
