"""The Django middleware among Django's own, under WSGI and ASGI, and with REST framework."""

import asyncio
import gc
import importlib
import io
import threading
import uuid

import pytest
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler, WSGIRequest
from django.core.management import call_command
from django.http import FileResponse, HttpResponse, JsonResponse, StreamingHttpResponse
from django.middleware.csrf import get_token

from onceward import RETRY, ConfigurationError, current, keys
from onceward.http.asgi import IdempotencyMiddleware as AsgiMiddleware
from tests.shops.djangoshop import harness
from tests.shops.djangoshop.project import OURS
from tests.support.stores import states
from tests.support.waiting import auntil
from tests.support.web import client_of, keyed, problem_of, replayed

pytestmark = pytest.mark.migrated

SESSIONS = "django.contrib.sessions.middleware.SessionMiddleware"
CSRF = "django.middleware.csrf.CsrfViewMiddleware"
AUTH = "django.contrib.auth.middleware.AuthenticationMiddleware"
BLOCKING = "tests.shops.djangoshop.project.blocking_middleware"


@pytest.fixture
def store(new_store):
    return new_store("sqlite")


@pytest.fixture(params=["wsgi", "asgi"])
def serve(request, stack, store):
    """Gives a function that sends one request to Django's real handler."""

    def make(view, middleware=(OURS,), **options):
        options = options if options.get("ATOMIC") else {"STORE": store} | options
        stack.enter_context(harness.site(view, middleware, **options))
        return harness.sender(WSGIHandler() if request.param == "wsgi" else ASGIHandler())

    return make


@pytest.fixture
def users(stack, new_store):
    stack.enter_context(harness.database(new_store("sqlite")))
    call_command("migrate", verbosity=0)
    model = importlib.import_module("django.contrib.auth.models").User
    return {name: model.objects.create(username=name) for name in ("alice", "bob")}


@pytest.mark.parametrize("is_async", [False, True])
def test_an_unknown_request_has_its_notes_and_route(serve, store, is_async):
    def view(request):
        current().note(order="O-1")
        return HttpResponse(status=502)

    async def async_view(request):
        return view(request)

    send = serve(async_view if is_async else view)
    assert [send(headers=headers).status_code for headers in ({}, keyed("k"))] == [502, 502]
    (key,) = keys.list(store)
    assert (key.method, key.route, key.notes) == ("POST", "/", {"order": "O-1"})


def looking(look):
    return lambda get_response: lambda request: (look(request), get_response(request))[1]


reads_body = looking(lambda request: request.body)
reads_form = looking(lambda request: request.POST)
reads_stream = looking(lambda request: request.read())


def upload(request):
    return JsonResponse({"note": request.POST["note"], "size": len(request.FILES["scan"].read())})


@pytest.mark.parametrize("size", [5, 2 << 20])
@pytest.mark.parametrize("reader", ["reads_body", "reads_form"])
@pytest.mark.parametrize("order", [1, -1], ids=["before", "behind"])
def test_middleware_that_reads_the_body(serve, reader, order, size):
    send = serve(upload, [f"{__name__}.{reader}", OURS][::order])

    def post(note, content):
        return send(headers=keyed("k"), data={"note": note}, files={"scan": content})

    first, second = (post("n", bytes(size)) for _ in range(2))
    assert first.json() == second.json() == {"note": "n", "size": size}
    assert replayed(second)
    for other in (post("m", bytes(size)), post("n", b"x" * size)):
        assert problem_of(other) == (422, "key-reused")


@pytest.mark.parametrize("method", ["POST", "PATCH"])
def test_a_json_body_after_middleware_that_looked_for_a_form(serve, method):
    send = serve(lambda request: HttpResponse(request.body), [f"{__name__}.reads_form", OURS])
    assert send(method, headers=keyed("k"), json={"a": 1}).json() == {"a": 1}


def test_an_upload_above_what_django_holds_in_memory(serve):
    response = serve(upload)(headers=keyed("k"), data={"note": "n"}, files={"scan": bytes(9 << 20)})
    assert response.json()["size"] == 9 << 20


def test_a_stream_that_was_used_up_is_not_taken_for_an_empty_body(serve, store, caplog):
    send = serve(HttpResponse, [f"{__name__}.reads_stream", OURS])
    assert send(headers=keyed("k"), json=1).status_code == 500
    assert "used up the request's stream" in caplog.text
    assert states(store) == {}


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("others", ["before", "behind"])
def test_csrf_and_sessions(serve, users, others, atomic):
    def view(request):
        request.session["visits"] = request.session.get("visits", 0) + 1
        return JsonResponse({"token": get_token(request), "visits": request.session["visits"]})

    theirs = [SESSIONS, CSRF, AUTH]
    send = serve(view, [*theirs, OURS] if others == "before" else [OURS, *theirs], ATOMIC=atomic)
    page = send("GET")
    headers = keyed("k", Cookie="; ".join(map("=".join, page.cookies.items())))
    assert send(headers=headers | keyed("no token")).status_code == 403
    form = {"data": {"csrfmiddlewaretoken": page.json()["token"]}, "files": {"scan": b"x"}}
    first, second = (send(headers=headers, **form) for _ in range(2))
    assert (first.json()["visits"], second.content) == (2, first.content)
    assert ("sessionid" in first.cookies, "sessionid" in second.cookies) == (True, True)
    assert send("GET", headers=headers).json()["visits"] == 3


def test_each_signed_in_user_has_keys_of_their_own(serve, users):
    def view(request):
        if name := request.GET.get("as"):
            importlib.import_module("django.contrib.auth").login(request, users[name])
        return HttpResponse(request.user.username)

    def post_as(name):
        cookie = send("GET", params={"as": name}).cookies["sessionid"]
        response = send(headers=keyed("k", Cookie=f"sessionid={cookie}"))
        return response.text, replayed(response)

    send = serve(view, [SESSIONS, AUTH, OURS])
    assert [post_as(name) for name in ("alice", "bob", "alice")] == [
        ("alice", False),
        ("bob", False),
        ("alice", True),
    ]
    assert send(headers=keyed("k")).text == ""


def add_tea(request):
    if request.method == "POST":
        request.session["basket"] = [*request.session.get("basket", []), "tea"]
    return JsonResponse(request.session.get("basket"), safe=False)


def giving_guests_an_id(get_response):
    def give(request):
        response = get_response(request)
        if "guest" not in request.COOKIES:
            response.set_cookie("guest", uuid.uuid4().hex)
        return response

    return give


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("before", ["", "sessionid=expired0expired0"])
def test_a_guests_replay_brings_the_session_that_holds_the_basket(serve, users, atomic, before):
    middleware = [f"{__name__}.giving_guests_an_id", SESSIONS, AUTH, OURS]
    send, key = serve(add_tea, middleware, ATOMIC=atomic), keyed(str(uuid.uuid4()))
    lost, repeat = (send(headers=key | {"Cookie": before}) for _ in range(2))
    assert dict(repeat.cookies) == dict(lost.cookies)
    cookie = {"Cookie": "; ".join(map("=".join, repeat.cookies.items()))}
    assert replayed(send(headers=key | cookie))
    assert send("GET", headers=cookie).json() == ["tea"]


@pytest.mark.parametrize("atomic", [False, True])
def test_a_session_is_saved_although_its_client_hangs_up(stack, store, users, atomic):
    began, loop = asyncio.Event(), asyncio.new_event_loop()

    async def view(request):
        loop.call_soon_threadsafe(began.set)
        for _ in range(100):  # turns enough for a cancellation to arrive
            await asyncio.sleep(0)
        return await sync_to_async(add_tea)(request)

    options = {"ATOMIC": True} if atomic else {"STORE": store}
    stack.enter_context(harness.site(view, [SESSIONS, OURS], **options))
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(hang_up(began, None))
    (session,) = importlib.import_module("django.contrib.sessions.models").Session.objects.all()
    assert session.get_decoded() == {"basket": ["tea"]}


@pytest.mark.parametrize("atomic", [False, True])
def test_a_view_that_signs_out_is_not_run_again_for_nobody(serve, users, atomic):
    auth, runs = importlib.import_module("django.contrib.auth"), []

    def view(request):
        if request.method == "GET":
            auth.login(request, users["alice"])
        else:
            runs.append(len(request.body))
            auth.logout(request)
        return HttpResponse(len(runs))

    send = serve(view, [SESSIONS, AUTH, OURS], ATOMIC=atomic)
    headers = keyed("k", Cookie="sessionid=" + send("GET").cookies["sessionid"])
    assert [send(headers=headers, content=bytes(2 << 20)).text for _ in range(2)] == ["1", "1"]
    assert problem_of(send(headers=keyed("k"))) == (422, "other-credentials")


def by_token(get_response):
    def sign_in(request):
        request.user = importlib.import_module("django.contrib.auth.models").User(pk=1)
        return get_response(request)

    return sign_in


@pytest.mark.parametrize("login", ["session", "token"])
def test_one_tenants_user_never_gets_anothers_response(serve, users, login):
    def view(request):
        if request.method == "GET":
            importlib.import_module("django.contrib.auth").login(request, users["alice"])
        return HttpResponse()

    send = serve(
        view, [SESSIONS, AUTH, OURS] if login == "session" else [f"{__name__}.by_token", OURS]
    )
    cookie = "sessionid=" + send("GET").cookies["sessionid"] if login == "session" else ""
    for key, name in (
        (uuid.uuid4().hex, "Host"),
        (uuid.uuid4().hex, "X-Tenant-Key"),
        ("1", "X-Site"),
    ):
        answers = [send(headers=keyed(key, Cookie=cookie, **{name: who})) for who in "aba"]
        assert [(r.status_code, replayed(r)) for r in answers] == [
            (200, False),
            (422, False),
            (200, True),
        ]
    refreshed = [send(headers=keyed("2", Cookie=cookie, Authorization=token)) for token in "ab"]
    assert replayed(refreshed[1]) == (login == "token")


def test_a_view_that_signs_in_and_headers_beside_a_session(serve, users):
    def checkout(request):
        importlib.import_module("django.contrib.auth").login(request, users["alice"])
        return HttpResponse()

    send = serve(checkout, [SESSIONS, AUTH, OURS])
    cookie = "sessionid=" + send(headers=keyed("guest")).cookies["sessionid"]
    assert problem_of(send(headers=keyed("guest", Cookie=cookie))) == (422, "other-credentials")

    send = serve(lambda _: HttpResponse(), [SESSIONS, AUTH, OURS])
    answers = [send(headers=keyed("k", Cookie=cookie, Authorization=token)) for token in "aab"]
    assert [(r.status_code, replayed(r)) for r in answers] == [
        (200, False),
        (200, True),
        (422, False),
    ]


@pytest.mark.parametrize("atomic", [False, True])
def test_rest_framework(serve, users, atomic):
    from rest_framework import authentication, exceptions, permissions, response, views

    class ByName(authentication.BaseAuthentication):
        def authenticate(self, request):
            user = users.get(request.headers.get("Authorization"))
            return user and (user, None)

    class Orders(views.APIView):
        authentication_classes = (ByName,)
        permission_classes = (permissions.IsAuthenticated,)

        def post(self, request):
            runs.append(request.user.username)
            if not request.data.get("sku"):
                raise exceptions.ValidationError("no sku")
            return response.Response({"sku": request.data["sku"]}, 201)

    def post(key, user, **body):
        return send(headers=keyed(key, Authorization=user), **body)

    runs, send = [], serve(Orders.as_view(), [SESSIONS, CSRF, AUTH, OURS], ATOMIC=atomic)
    assert post("1", "nobody", json={"sku": "A"}).status_code == 403
    for _ in range(2):
        assert post("1", "alice", json={"sku": "A"}).json() == {"sku": "A"}
        assert post("2", "alice", data={"sku": "B"}, files={"scan": b"x"}).json() == {"sku": "B"}
        assert post("3", "alice", json={}).status_code == 400
    assert not replayed(post("1", "bob", json={"sku": "A"}))
    assert runs == ["alice"] * 3 + ["bob"]


def fail(request):
    raise {b"refused": ConnectionRefusedError, b"timeout": TimeoutError}[request.body]


def look_up(attempt):
    assert threading.current_thread() is attempt.request.thread
    return RETRY if attempt.key == "again" else HttpResponse(attempt.error, status=202)


def note_thread(request):
    request.thread = threading.current_thread()


def test_options_by_dotted_path(serve, store):
    send = serve(
        fail,
        RETRY_ON=["builtins.ConnectionRefusedError"],
        ON_UNKNOWN=f"{__name__}.look_up",
        CALLER=f"{__name__}.note_thread",
    )
    for error in ("refused", "timeout"):
        assert send(headers=keyed(error), content=error).status_code == 500
    assert states(store) == {"timeout": "unknown"}
    found = send(headers=keyed("timeout"), content="timeout")
    assert (found.status_code, found.text) == (202, "TimeoutError")


def blocking_chunks():
    yield b"-"
    yield current().derive("psp")


async def awaited_chunks():
    for chunk in blocking_chunks():
        yield chunk


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("chunks", [blocking_chunks, awaited_chunks])
def test_streams_of_either_kind_under_either_server(serve, users, chunks, atomic):
    send = serve(lambda _: StreamingHttpResponse(chunks()), ATOMIC=atomic)
    first, second, unkeyed = (send(headers=headers) for headers in (keyed("k"), keyed("k"), {}))
    assert (first.content, replayed(second)) == (second.content, True)
    assert len(first.content) == len(unkeyed.content) == 37


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
def test_a_file_response_is_stored_and_closed(serve):
    file = io.BytesIO(b"the receipt")
    send = serve(lambda _: FileResponse(file))
    assert [send(headers=keyed("k")).text for _ in range(2)] == ["the receipt"] * 2
    assert file.closed


def test_a_replay_gains_no_content_type(serve):
    def view(_):
        response = HttpResponse(status=204)
        del response["Content-Type"]
        return response

    send = serve(view)
    assert ["content-type" in send(headers=keyed("k")).headers for _ in range(2)] == [False] * 2


def discarding(get_response):
    return lambda request: get_response(request) and HttpResponse(status=502)


@pytest.mark.parametrize("chunks", [blocking_chunks, awaited_chunks])
async def test_a_stream_that_outer_middleware_drops_is_unknown(stack, store, chunks):
    middleware = [f"{__name__}.discarding", OURS]
    view = lambda _: StreamingHttpResponse(chunks())  # noqa: E731
    stack.enter_context(harness.site(view, middleware, STORE=store))
    assert (await client_of(ASGIHandler()).post("/", headers=keyed("k"))).status_code == 502
    await auntil(lambda: gc.collect() >= 0 and states(store) == {"k": "unknown"})


async def hang_up(when, send):
    """A request whose client leaves at that event."""
    messages = [{"type": "http.request"}]

    async def receive():
        return messages.pop() if messages else await when.wait() and {"type": "http.disconnect"}

    scope = {"type": "http", "method": "POST", "path": "/", "query_string": b""}
    headers = [(b"host", b"shop.test"), (b"idempotency-key", b"k")]
    await ASGIHandler()({**scope, "headers": headers}, receive, send)


@pytest.mark.parametrize("middleware", [[OURS], [BLOCKING, OURS], [OURS, BLOCKING]], ids=str)
async def test_a_hang_up_does_not_cancel_an_async_view(stack, store, middleware):
    began, messages = asyncio.Event(), []

    async def view(request):
        began.set()
        for _ in range(100):  # turns enough for a cancellation to arrive
            await asyncio.sleep(0)
        return HttpResponse("paid")

    async def send(message):
        messages.append(message)

    stack.enter_context(harness.site(view, middleware, STORE=store))
    await hang_up(began, send)
    assert (states(store), messages) == ({"k": "done"}, [])


@pytest.mark.parametrize("server", ["blocks", "raises"])
async def test_a_hang_up_while_a_stream_is_sent(stack, store, server):
    sending = asyncio.Event()

    async def send(message):
        if message.get("body"):
            if server == "raises":
                raise ConnectionResetError
            sending.set()
            await asyncio.Future()

    view = lambda _: StreamingHttpResponse(awaited_chunks())  # noqa: E731
    stack.enter_context(harness.site(view, STORE=store))
    await asyncio.gather(hang_up(sending, send), return_exceptions=True)
    await auntil(lambda: states(store) == {"k": "done"})
    assert len((await client_of(ASGIHandler()).post("/", headers=keyed("k"))).content) == 37


async def test_two_layers_on_one_store_are_refused(stack, store, caplog):
    stack.enter_context(harness.site(HttpResponse, STORE=store))
    client = client_of(AsgiMiddleware(ASGIHandler(), store))
    assert (await client.post("/", headers=keyed("k"))).status_code == 500
    assert "another name" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, '{"ATOMIC": True}'),
        ({"store": "sqlite://"}, "no option 'store'"),
        ({"ATOMIC": True, "STORE": "redis://localhost"}, "remove STORE"),
        ({"ATOMIC": True, "DATABASE": "other"}, "not in DATABASES"),
        ({"ATOMIC": True}, "django.db.backends.dummy"),
        ({"STORE": "sqlite://", "DATABASE": "default"}, "atomic mode"),
        ({"STORE": "sqlite://", "CALLER": "no.such.function"}, "CALLER cannot be imported"),
        ({"STORE": "sqlite://", "CALLER": "user"}, "caller must be a function"),
        ({"STORE": "sqlite://", "TTL": "1d"}, "ttl"),
    ],
)
def test_bad_settings(options, cause):
    with harness.site(HttpResponse, **options), pytest.raises(ConfigurationError, match=cause):
        WSGIHandler()


def test_it_does_not_start_if_django_has_renamed_a_private_name(serve, monkeypatch):
    monkeypatch.setattr(WSGIRequest, "body", b"")  # so that reading it sets no `_body`
    with pytest.raises(ConfigurationError, match="version of django, which has no _body"):
        serve(upload)
