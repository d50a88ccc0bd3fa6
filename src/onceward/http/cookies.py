"""The cookies of a request and of its response, as far as they tell who is calling."""

import re
import time
from collections.abc import Iterable, Mapping
from email.utils import parsedate

from onceward.http.responses import SET_COOKIE, Headers
from onceward.keys.identity import is_guessable

# These change by themselves between retries, and no application identifies a caller by them.
_INCIDENTAL = re.compile(
    rb"""
    # Analytics and advertising.
      _g(?:a|id|at|ac|cl)(?:_.*)?|_dc_gtm_.*|__utm[a-z]+|__g(?:ads|pi)|__eoi|FP(?:ID|LC|AU)
    | _fb[pc]|_hj[A-Z].*|_cl[cs]k|_uet[sv]id|ajs_(?:anonymous|user|group)_id|_dd_s|_hp2_.*
    | (?:amp|AMP|AMP_MKTG)_[0-9a-f]{6,10}|amplitude_id.*|mp_.*_mixpanel|ph_.*_posthog|_pk_.*
    | __hs(?:tc|sc|src|fp)|hubspotutk|_mkto_trk|_pin_unauth|_ttp|_tt_.*|ttcsid.*|_scid.*|_rdt_.*
    | s_(?:cc|sq|vi|fid|ecid)|AMCVS?_.*|_ym_.*|Hm_lp?vt_.*|sensorsdata.*|ai_(?:user|session)
    | fs_(?:uid|lua)|_vwo.*|_vis_opt_.*|optimizely.*|_sp_(?:id|ses)\..*|intercom-.*|sbjs_.*
    | __stripe_[ms]id|_shopify_[sy]|__kla_id|rl_(?:anonymous_id|session|page_init_.*)
    # Consent.
    | (?i:(?!.*(?:sess|auth|csrf|token|id$)).*consent.*)|Optanon.*|cookielawinfo-.*|cmplz_.*
    | _iub_cs.*|didomi_token|usprivacy|cc_cookie|notice_(?:behavior|preferences|gdpr_prefs)
    # Bot checks.
    | __cf_bm|cf_clearance|cf_chl_.*|_cfuvid|__cfruid|__cfwaitingroom.*|datadome|_abck|ak_bmsc
    | bm_(?:s|sv|sz|mi)|_px(?:\d?|vid|hd|de|ff_.*)|pxcts|incap_ses_.*|visid_incap_.*|nlbi_.*
    | reese84|aws-waf-token|_GRECAPTCHA|TS01[0-9a-f]{6}
    # Load balancers.
    | AWSALB(?:TG)?(?:CORS)?|AWSALBAPP-\d|AWSELB(?:CORS)?|__cflb|GCI?LB|ARRAffinity(?:SameSite)?
    | ApplicationGatewayAffinity(?:CORS)?|ASLBSA(?:CORS)?|BIGipServer.*|SERVERID|ROUTEID
    | INGRESSCOOKIE|DO-LB|heroku-session-affinity|x-ms-routing-name|TiPMix
    """,
    re.VERBOSE,
)
_SECRET_NAME = re.compile(rb"sess|sid$|token|auth|jwt", re.IGNORECASE)
_RANDOM_VALUE = re.compile(rb"(?=[A-Za-z]{0,19}\d)[A-Za-z0-9]{20}")
_FLAG = re.compile(
    rb"\d?|true|false|yes|no|on|off|null|none|deleted|guest|anonymous", re.IGNORECASE
)


def received(headers: Iterable[bytes], overrides: Mapping[bytes, bool]) -> dict[bytes, list[bytes]]:
    """Return the values of each cookie that counts in these Cookie headers, by its name."""
    cookies: dict[bytes, list[bytes]] = {}
    for pair in b";".join(headers).split(b";"):
        name, value = _split(pair)
        if (name or value) and _counts(name, overrides):
            cookies.setdefault(name, []).append(value)
    return cookies


def without_overrides(headers: Headers, replayed: Iterable[bytes]) -> list[tuple[bytes, bytes]]:
    """Return the headers of a replay, less each Set-Cookie that would override a replayed one."""
    first = {cookie: _split(cookie)[0] for cookie in replayed}
    return [
        (name, value)
        for name, value in headers
        if name.lower() != SET_COOKIE or value in first or _split(value)[0] not in first.values()
    ]


def changed_by(headers: Iterable[bytes], overrides: Mapping[bytes, bool]) -> dict[bytes, bytes]:
    """Return what these Set-Cookie headers give each cookie that counts. A deleted one is empty."""
    changes = {}
    for header in headers:
        pair, *attributes = header.split(b";")
        name, value = _split(pair)
        if _counts(name, overrides):
            changes[name] = b"" if value == b'""' or _has_expired(attributes) else value
    return changes


def is_secret(name: bytes, value: bytes) -> bool:
    """Whether the cookie looks like a session, and not like a setting such as `lang=en`."""
    if _RANDOM_VALUE.search(value) or not is_guessable(value):
        return True
    return bool(_SECRET_NAME.search(name)) and not _FLAG.fullmatch(value)


def _split(pair: bytes) -> tuple[bytes, bytes]:
    name, equals, value = pair.partition(b"=")
    return (name.strip(), value.strip()) if equals else (b"", name.strip())


def _counts(name: bytes, overrides: Mapping[bytes, bool]) -> bool:
    return overrides.get(name.lower(), not _INCIDENTAL.fullmatch(name))


def _has_expired(attributes: Iterable[bytes]) -> bool:
    given = {name.lower(): value for name, value in map(_split, attributes)}
    if age := given.get(b"max-age"):  # which takes precedence: RFC 6265, 5.3
        return age.startswith(b"-") or not age.strip(b"0")
    expiry = parsedate(given.get(b"expires", b"").decode("latin-1"))
    return bool(expiry and expiry[:6] <= time.gmtime()[:6])
