"""The documented names and calls, which no release may break.

A name may gain optional parameters, and `**options` may become explicit keywords.
"""

import inspect
import pkgutil
import re
import typing
from datetime import timedelta
from pathlib import Path

import pytest

import onceward

ROOT = Path(__file__).parent.parent

# In these signatures, `=...` marks an optional parameter whose default value is not pinned.
RISKS = "allow_loss=False, allow_eviction=False"
GUARD = f"ignore=(), name=..., ttl=86400, wait=5, lease=30, on_unknown='hold', retry_on=(), {RISKS}"
RUN = "name=..., ttl=86400, lease=30, wait=5, attempts=25"
MIDDLEWARE = (
    "(app, store=None, *, atomic=False, session=None, caller=None, credentials=(), methods=...,"
    " header='Idempotency-Key', required=False, max_body=100 << 20, max_response=10 << 20,"
    " exclude=(),"
    f" {GUARD})"
)
RETRIES = "attempts=5, deadline=None, backoff='jittered', delay=0.2, max_delay=..."
CLIENT = f"new_key=..., budget=30, methods=..., header='Idempotency-Key', {RETRIES}"
MESSAGE = "topic, body, *, partition_key=None, id=None, headers=None"
CONSUMING = (
    "group, store=None, ordered=True, attempts=..., backoff='exponential', delay=0.5,"
    " max_delay=..., lease=30, message_id=None, retention=7 * 86400, batch=..., options=None"
)

CALLS = {
    "idempotent": f"(store=None, *, key, {GUARD})",
    "atomic": f"(*, key, {GUARD})",
    "current": "()",
    "current_session": "()",
    "on_commit": "(function)",
    "outside": "()",
    "testing.sent": "(db, topic=None)",
    "testing.deliver": (
        "(consumer, body, *, times=1, topic=None, id=None, partition_key=None, headers=None)"
    ),
    "testing.crash_points": "()",
    "testing.join_transaction": "(db)",
    "django.atomic": "(*, key, using='default', ignore=(), name=..., ttl=86400, wait=5)",
    "django.send": f"({MESSAGE}, delay=None, at=None, notify=True, using='default')",
    "django.idempotency_required": "(view)",
    "django.idempotency_exempt": "(view)",
    "django.cancel": "(topic, id, *, using='default')",
    "django.Consumer": "(topic, handler, *, group, broker=None, using='default', attempts=...)",
    "django.workflow": f"(*, key, using='default', {RUN})",
    "workflows.workflow": f"(store=None, *, key, {RUN}, session=None)",
    "workflows.Finisher": "(workflows, *, concurrency=8)",
    "aio.Finisher": "(workflows, *, concurrency=8)",
    "workflows.Abort": "(reason='')",
    "include_name": "(name, type_, parent_names)",
    "Attempt.derive": "(self, label=...)",
    "http.Response": "(status, headers, body)",
    "http.asgi.IdempotencyMiddleware": MIDDLEWARE,
    "http.wsgi.IdempotencyMiddleware": MIDDLEWARE,
    "http.fastapi.idempotency_key": "(*, required=False)",
    "http.django.IdempotencyMiddleware": "(get_response)",
    "http.client.RetryTransport": f"(transport=None, *, {CLIENT})",
    "http.client.AsyncRetryTransport": f"(transport=None, *, {CLIENT})",
    "http.client.RetryAdapter": f"(adapter=None, *, {CLIENT})",
    "http.client.key_of": "(outcome)",
    "celery.relay_from": "(app, store=None, *, using=None)",
    "retry.retrying": f"(*, on, {RETRIES})",
    "retry.current_key": "()",
    "versions.etag": "(version)",
    "versions.if_match": "(header)",
    "versions.search.version_of": "(hit)",
    "coordination.Held.check": "(self)",
    "coordination.Held.release": "(self)",
    "messaging.Message.json": "(self)",
    "messaging.Outputs.send": f"(self, {MESSAGE})",
}

# Each of these has a twin of the same name in `onceward.aio`. "await" says that the twin is async.
CALLS_WITH_TWINS = {
    ("", "migrate"): "await (store=None)",
    ("versions", "insert_once"): "await (db, table, values)",
    ("versions", "upsert"): "await (db, table, values, *, version=None)",
    ("versions", "update_versioned"): (
        "await (engine, table, where, change, *, version=None, expect=..., attempts=10,"
        " lock_after=3)"
    ),
    ("versions", "StateMachine"): "(column, moves, *, start=None, version=None)",
    ("versions", "StateMachine.advance"): (
        "await (self, db, where, to, values=None, *, version=None)"
    ),
    ("versions.search", "create_once"): "await (client, index, id, document, *, routing=...)",
    ("versions.search", "update_document"): (
        "await (client, index, id, change, *, expect=..., attempts=50, check_mapping=True,"
        " routing=..., refresh=...)"
    ),
    ("coordination", "Lock"): f"(store, name, *, lease=30, wait=10, max_hold=None, {RISKS})",
    ("coordination", "Lock.acquire"): "await (self)",
    ("coordination", "Sequence"): f"(store, name, *, {RISKS})",
    ("coordination", "Sequence.next"): "await (self)",
    ("coordination", "Snowflake"): f"(store=None, *, lease=1, {RISKS})",
    ("coordination", "Snowflake.next"): "await (self)",
    ("coordination", "Stock"): f"(store, name, *, lapse=None, {RISKS})",
    ("coordination", "Stock.add"): "await (self, quantity, *, key)",
    ("coordination", "Stock.reserve"): "await (self, quantity=1, *, key, lapse=None)",
    ("coordination", "Stock.confirm"): "await (self, key)",
    ("coordination", "Stock.cancel"): "await (self, key)",
    ("coordination", "Stock.available"): "await (self)",
    ("coordination", "Stock.reservations"): "await (self)",
    ("coordination", "Stock.delete"): "await (self)",
    ("messaging", "send"): f"await (db, {MESSAGE}, delay=None, at=None, notify=True)",
    ("messaging", "cancel"): "await (db, topic, id)",
    ("celery", "enqueue"): "await (db, signature)",
    ("messaging", "Consumer"): (
        f"(broker, topic, handler, *, delivery='effectively-once', session=None, {CONSUMING})"
    ),
    ("messaging", "Processor"): f"(broker, topic, handler, *, {CONSUMING})",
    ("messaging", "Relay"): (
        "(store, to, *, topics=None, name=None, retention=7 * 86400, options=None,"
        " allow_loss=False)"
    ),
    **{
        ("messaging", f"{service}.{method}"): signature
        for service in ("Consumer", "Processor", "Relay")
        for method, signature in [
            ("run", "await (self)"),
            ("drain", "await (self)"),
            ("run_once", "await (self)"),
            ("stop", "(self)"),
        ]
    },
    ("messaging", "Producer"): (
        f"(broker, *, delivery='at-least-once', options=None, allow_loss=False, {RETRIES})"
    ),
    ("messaging", "Producer.send"): f"await (self, {MESSAGE})",
    ("messaging", "Producer.close"): "await (self)",
    ("config", "Agent"): (
        "(name, *, node, center=None, token=None, ca_file=None, check=None, on_change=None,"
        " health=None, labels=None, dir=None, mode='push', heartbeat=4, hook_timeout=30,"
        " file_mode=None, file_group=None)"
    ),
    ("config", "Agent.start"): "await (self)",
    ("config", "Agent.wait"): "await (self, timeout=30)",
    ("config", "Agent.stop"): "await (self)",
}

SELECTION = "store=None, key=..., *, name=None, id=..."
FILTERS = "error=None, since=None, notes=None, route=None"
KEY_COMMANDS = {
    "list": f"(store=None, *, name=None, state=None, {FILTERS}, limit=None)",
    "show": f"({SELECTION})",
    "resolve": f"({SELECTION}, result=..., status=None, ttl=None, force=False)",
    "release": f"({SELECTION}, {FILTERS}, force=False)",
}
CALLS |= {
    f"{home}.{name}": signature
    for home in ("keys", "aio.keys")
    for name, signature in KEY_COMMANDS.items()
}

ATTRIBUTES = {
    "": "RETRY aio keys Db AsyncDb",
    "keys.ListedKey": "id name key state error method route notes age started_at derive",
    "keys.ShownKey": "has_result result result_not_stored",
    "Attempt": "name key arguments request error earlier_start notes note anote",
    "BrokerUnavailable": "message_id",
    "testing.Crash": "key point __enter__ __exit__",
    "messaging.Message": "topic id partition_key headers body",
    "messaging.Producer": "__enter__ __exit__",
    "aio.Producer": "__aenter__ __aexit__",
    "coordination.Held": "token lost",
    "coordination.Reservation": "key quantity state",
    "coordination.Lock": "__enter__ __exit__",
    "aio.Lock": "__aenter__ __aexit__",
    "config.Config": "version hash files json",
    "config.Folder": "config files version json",
    "config.Agent": "config files version __enter__ __exit__",
    "aio.Agent": "config files version __aenter__ __aexit__",
}

# What each error can be caught as, beside OncewardError.
ERRORS = {
    "AccessDenied": [],
    "BodyConsumed": [],
    "BrokerUnavailable": [],
    "CenterUnavailable": [],
    "ConfigurationError": [ValueError],
    "IllegalTransition": [],
    "InProgress": [],
    "InvalidArgument": [TypeError],
    "InvalidConfig": [ValueError],
    "InvalidKey": [ValueError],
    "InvalidMessage": [ValueError],
    "InvalidValue": [ValueError],
    "KeyReused": [],
    "LeaseLost": [],
    "LockLost": [],
    "LockTimeout": [TimeoutError, OSError],
    "MessageRefused": [],
    "MissingDriver": [onceward.ConfigurationError, ValueError],
    "NotFound": [LookupError],
    "OtherCredentials": [onceward.KeyReused],
    "OutcomeUnknown": [],
    "OutsideAttempt": [LookupError],
    "ReservationLapsed": [onceward.IllegalTransition],
    "ResultNotStored": [],
    "SchemaMissing": [],
    "StoreUnavailable": [],
    "TransactionLost": [],
    "TransactionMisuse": [],
    "UnreadableMessage": [ValueError],
    "UnsafeStore": [onceward.ConfigurationError, ValueError],
    "VersionConflict": [],
    "VersionRequired": [],
}


def find(*path):
    return pkgutil.resolve_name(".".join(filter(None, ["onceward", *path])))


def takes_extra_keyword(parameters, name):
    """Whether `**options` takes this name. Where it is typed, the name must be in its TypedDict."""
    for parameter in parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            declared = typing.get_args(parameter.annotation)
            return not declared or name in declared[0].__annotations__
    return False


def assert_accepts(function, documented):
    """Asserts that every call which fits the documented signature binds, and means the same."""
    promised = inspect.signature(eval(f"lambda {documented[1:-1]}: None")).parameters
    signature = inspect.signature(function)
    actual = signature.parameters

    positional = [name for name, each in promised.items() if each.kind is not each.KEYWORD_ONLY]
    by_position = signature.bind_partial(*positional).arguments
    assert by_position == {name: name for name in positional}
    signature.bind(**{name: name for name, each in promised.items() if each.default is each.empty})

    for name, each in promised.items():
        if name not in actual or actual[name].kind is each.VAR_KEYWORD:
            assert takes_extra_keyword(actual, name), name
        elif each.default not in (each.empty, ...):
            default = actual[name].default
            in_seconds = default.total_seconds() if isinstance(default, timedelta) else default
            assert in_seconds == each.default, name


@pytest.mark.parametrize("name", CALLS)
def test_a_documented_call_still_binds(name):
    assert_accepts(find(name), CALLS[name])


@pytest.mark.parametrize("path", CALLS_WITH_TWINS, ids=lambda path: path[1])
def test_a_documented_call_and_its_async_twin_still_bind(path):
    blocking, twin, documented = find(*path), find("aio", path[1]), CALLS_WITH_TWINS[path]
    for function in (blocking, twin):
        assert_accepts(function, documented.removeprefix("await "))
    assert not inspect.iscoroutinefunction(blocking)
    assert inspect.iscoroutinefunction(twin) == documented.startswith("await ")


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a=1, *, c=2: None,
        lambda a, b=1, *, renamed=2: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=1, *, c=3: None,
        lambda a, b=1, *, c=2, required: None,
    ],
)
def test_a_signature_that_breaks_a_call_is_noticed(changed):
    assert_accepts(lambda a, b=1, added=0, **options: None, "(a, b=1, *, c=2)")
    with pytest.raises((AssertionError, TypeError)):
        assert_accepts(changed, "(a, b=1, *, c=2)")


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_the_documented_attributes_exist(owner):
    found = find(owner)
    assert set(ATTRIBUTES[owner].split()) <= {*dir(found), *inspect.get_annotations(found)}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_caught_by_the_same_except_clauses(name):
    error = find(name)
    pinned = {*map(find, ERRORS), onceward.OncewardError}
    bases = {base for base in error.__mro__[1:] if base in pinned or base.__module__ == "builtins"}
    assert bases == {*ERRORS[name], onceward.OncewardError, *Exception.__mro__}


def test_the_errors_of_versioned_writes_name_their_http_status():
    errors = "NotFound", "IllegalTransition", "VersionConflict", "VersionRequired"
    assert [find(name).status_code for name in errors] == [404, 409, 412, 428]


def test_every_import_in_the_docs_and_examples_works():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.py")]
    text = "\n".join(page.read_text() for page in pages)
    imports = set(re.findall(r"^ *from (onceward[\w.]*) import (\w[\w, ]*)", text, re.MULTILINE))
    assert ("onceward.config", "Agent") in imports
    for module, names in imports:
        exec(f"from {module} import {names}", {})
