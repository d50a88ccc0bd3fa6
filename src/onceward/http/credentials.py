"""Which request headers and client certificates tell who is calling. Names are in lower case."""

import functools
import re
import ssl
from collections.abc import Mapping
from typing import Any

HOSTS = (b"host", b"x-forwarded-host", b"x-original-host", b"x-host", b"forwarded")

# These match words, since each gateway has its own names: X-Api-Key, X-Tenant-ID. Records of 0.5
# are compared by these two patterns alone, so do not change them: refine `is_credential`.
_IDENTIFYING = re.compile(
    rb"auth|cookie|token|jwt|secret|passw|credential|session|oidc|identity|principal|user|tenant"
    rb"|account|customer|merchant|organi[sz]ation|company|workspace|consumer|e-?mail|client-?cert"
    rb"|key(?:$|[-_]|id)|(?:^|[-_])(?:org|team|project|uid|sub|subject|login)(?:$|[-_]|id)"
    rb"|(?:client|app|application|shop|store|member|partner|seller)[-_]?id"
)
_INCIDENTAL = re.compile(rb"user-agent|^sec-|[cx]srf|idempoten|captcha|^proxy-|timestamp|nonce")
_OF_ONE_ATTEMPT = re.compile(
    rb"postman-token|waf-token|(?:ssl|tls)-session|(?:trace|correlation|request)-?id$|-ip$"
)

_CERTIFICATE = re.compile(
    rb"client-?cert|ssl-client(?!-v-remain)|(?:ssl|tls)-cert|mtls"
    rb"|client-(?:[si]-)?(?:dn|cn|san|subject|issuer|serial|fingerprint)\b"
    rb"|\bcert-(?:subject|issuer|serial|fingerprint|thumbprint)"
)
# Each pod of a service mesh has a certificate of its own for the identity that follows.
_HASH_OF_A_POD = re.compile(rb'Hash=[0-9a-f]+;(?=Subject="";URI=spiffe://)')

# Tokens are what a client may refresh between retries.
_TOKEN = re.compile(rb"(?:authorization|authentication|\bauth|token|jwt|jwt-assertion|oidc-data)$")
_OTHER_SECRET = re.compile(
    rb"(?:secret|password|credentials?|session|(?:api|access|auth|session|subscription)-?key"
    rb"|(?:secret|private)-?key|session-?id)$"
)
_OF_A_TENANT = re.compile(rb"tenant|org|account|workspace|shop|store|project|team|merchant")

_STANDARD = re.compile(
    rb"(?:accept|access-control|content|if|sec|want)(?:-.*)?|a-im|alt-used|available-dictionary"
    rb"|cache-control|connection|device-memory|dnt|downlink|dpr|early-data|ect|expect|from"
    rb"|http2-settings|keep-alive|last-event-id|max-forwards|origin|pragma|prefer|priority|purpose"
    rb"|range|referer|rtt|save-data|te|trailer|transfer-encoding|upgrade|via|viewport-width"
    rb"|upgrade-insecure-requests|warning|width"
)
_VARYING = re.compile(
    rb"""
    # Tracing and request ids.
      trac(?:e|ing)|baggage|\b(?:b3|span|spanid|sw8|ot|newrelic|datadog|dynatrace|instana)\b
    | correlation|telemetry|request-context|\b(?:ms-cv|goog-api-client)$
    | (?:request|invocation|transmission|\b(?:req|unique|log))-?(?:uu)?id\b
    # Proxies, load balancers and CDNs.
    | forwarded-(?:for|by|port|proto|protocol|scheme|server|ssl)\b|\b(?:ip|ipv6|geoip)\b|^x-scheme$
    | ^(?:x-)?(?:akamai|amz-cf|amzn-tls|appengine|arr|azure|cdn|cf|cloudfront|envoy(?!-original)
                |fastly|fd|fly|kong|l5d|nf|railway|rndr|ssl|tls|varnish|vercel)\b
    | \b(?:remote|real|client)-(?:addr|address|port)$
    # Attempt counters.
    | attempt|retry|retrie[sd]|redeliver|(?:delivery|receive|execution)-?count|^amz-sdk-
    | ^x-cloudtasks-task(?:eta|previous)
    # Signatures.
    | signature|hmac|checksum|digest|\b(?:sig|sign|dpop|sha256)\b
    # Times.
    | \b(?:date|time|timer|ts|timeout|deadline|expires)\b|(?:request|queue)-start|-at$
    """,
    re.VERBOSE,
)
_FORWARDED_HOST = re.compile(rb'(?:^|[;,])\s*host=("[^"]*"|[^;,]*)', re.IGNORECASE)

# mod_ssl, uWSGI and Werkzeug set these. A client cannot, since its headers get the prefix HTTP_.
_CERTIFICATE_VARIABLES = (
    "SSL_CLIENT_CERT",
    "SSL_CLIENT_S_DN",
    "SSL_CLIENT_S_DN_CN",
    "SSL_CLIENT_I_DN",
    "SSL_CLIENT_M_SERIAL",
    "HTTPS_CC",
    "HTTPS_DN",
)


def is_identifying(name: bytes) -> bool:
    """Whether the name suggests a secret or an identity."""
    return bool(_IDENTIFYING.search(name)) and not _INCIDENTAL.search(name)


def is_credential(name: bytes) -> bool:
    """Whether a repeat must bring this header unchanged, whatever its key looks like."""
    return is_identifying(name) and not _OF_ONE_ATTEMPT.search(name)


def is_secret(name: bytes) -> bool:
    """Whether only the caller knows this header's value, unlike a user's or a tenant's id."""
    return is_credential(name) and bool(_TOKEN.search(name) or _OTHER_SECRET.search(name))


def is_users_token(name: bytes) -> bool:
    """Whether the header holds a token that says who the user is, and nothing else."""
    return bool(_TOKEN.search(name)) and not _OF_A_TENANT.search(name)


def is_certificate(name: bytes) -> bool:
    """Whether a proxy passes on a client certificate, or a part of one, in this header."""
    return bool(_CERTIFICATE.search(name))


def is_custom(name: bytes) -> bool:
    """Whether the header is neither standard nor known to vary between retries."""
    varies = _VARYING.search(name) or _INCIDENTAL.search(name) or _OF_ONE_ATTEMPT.search(name)
    return not (varies or _STANDARD.fullmatch(name))


def certificate_in(value: bytes) -> bytes:
    """Return the header's value, less what changes with the pod that a retry passes through."""
    return _HASH_OF_A_POD.sub(b"", value)


@functools.lru_cache(maxsize=256)
def hosts_in(name: bytes, value: bytes) -> list[tuple[bytes, bytes]]:
    """Return the host names in a header of HOSTS, each with the header's name.

    Ports and addresses are left out, because they differ between the servers of one service.
    """
    given = _FORWARDED_HOST.findall(value) if name == b"forwarded" else value.split(b",")
    hosts = (re.sub(rb"\.?(?::\d*)?$", b"", each.strip(b' \t"').lower()) for each in given)
    return [(name, host) for host in hosts if not _is_address(host)]


def _is_address(host: bytes) -> bool:
    return host == b"localhost" or b":" in host or not host.strip(b"0123456789.")


def certificate_in_scope(scope: Mapping[str, Any]) -> bytes:
    """Return the client certificate from ASGI's TLS extension, or b"" if there is none."""
    if not (tls := (scope.get("extensions") or {}).get("tls")):
        return b""
    leaf = next(iter(tls.get("client_cert_chain") or ()), None)
    return str(leaf or tls.get("client_cert_name") or "").encode()


def certificate_in_environ(environ: Mapping[str, Any]) -> bytes:
    """Return the client certificate that a WSGI server has seen, or b"" if there is none."""
    if isinstance(socket := environ.get("gunicorn.socket"), ssl.SSLSocket):
        return socket.getpeercert(binary_form=True) or b""
    known = [(name, environ[name]) for name in _CERTIFICATE_VARIABLES if environ.get(name)]
    return ascii(known).encode() if known else b""
