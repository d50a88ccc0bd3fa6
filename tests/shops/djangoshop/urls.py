"""The shop in Django. Under ASGI its streams, and some of its views, are async."""

import asyncio
import functools

from asgiref.sync import sync_to_async
from django.conf import settings
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path

from tests.shops import effects
from tests.shops.djangoshop.models import Entry


def happen(request, order):
    def write():
        if settings.ONCEWARD["ATOMIC"]:
            Entry.objects.create(entry=order)

    effects.happen(settings.FOLDER, order, request.GET, write)


def with_effect(view):
    @functools.wraps(view)
    def run(request, order):
        happen(request, order)
        return view(request)

    return run


def create(request):
    status = int(request.GET.get("status", 201))
    response = JsonResponse(
        effects.receipt(len(request.body)), status=status, headers=effects.retry_after(request.GET)
    )
    response.set_cookie("session", "secret-cookie")
    return response


def raises(request):
    raise ConnectionError("the provider hung up")


def redirect(request):
    return HttpResponse(status=int(request.GET["status"]), headers={"Location": request.GET["to"]})


def drop_slash(request, order):
    return HttpResponse(status=307, headers={"Location": f"/orders/{order}"})


async def stream(request, order):
    await sync_to_async(happen)(request, order)
    chunks = effects.noise(settings.FOLDER, order, request.GET)

    async def awaited():
        while chunk := await asyncio.to_thread(next, chunks, None):
            yield chunk

    return StreamingHttpResponse(awaited() if hasattr(request, "scope") else chunks)


urlpatterns = [
    *(path(f"{name}/<order>", with_effect(create)) for name in ("orders", "other", "threaded")),
    path("orders/<order>/", drop_slash),
    path("raises/<order>", with_effect(raises)),
    path("redirect/<order>", with_effect(redirect)),
    path("stream/<order>", stream),
]
