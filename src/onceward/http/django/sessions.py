"""Django's session, whose changes are part of a keyed request's effect."""

import contextlib
import os
from typing import Any

from django.conf import settings
from django.contrib.sessions.exceptions import SessionInterrupted
from django.contrib.sessions.middleware import SessionMiddleware
from django.utils.module_loading import import_string

from onceward.http import responses
from onceward.http.exchange import Exchange
from onceward.http.rules import Outcome
from onceward.http.sealing import NONCE_SIZE
from onceward.runtime.flow import Flow


def middleware_around(ours: type) -> SessionMiddleware | None:
    """Another instance of the project's session middleware, if that stands before ours."""
    for found in map(import_string, settings.MIDDLEWARE):
        if found is ours:
            break
        if isinstance(found, type) and issubclass(found, SessionMiddleware):
            return found(_never_called)
    return None


def _never_called(request: Any) -> Any:
    raise AssertionError("only process_response is used")


def has_changes(request: Any, response: Any) -> bool:
    """Whether a successful view has changed the session."""
    return response.status_code < 400 and hasattr(request, "session") and request.session.modified


def save(middleware: SessionMiddleware, request: Any, response: Any) -> None:
    """Save the session and set its cookie before the outcome is settled.

    Left to the middleware around ours, a hang-up or a crash would lose what a replay reports.
    """
    with contextlib.suppress(SessionInterrupted):  # which that middleware then meets and reports
        middleware.process_response(request, response)
        request.session.modified = False


def store_for_signed_out(exchange: Exchange, response: Any) -> Flow[None]:
    """Store the response also for a retry whose session the view has ended, as `logout()` does.

    That retry comes as nobody, whose keys are not the user's, and would run a second time.
    """
    status, headers, keyed = response.status_code, responses.headers_of(response), exchange.keyed
    if exchange.rules.leased_outcome(status, headers, keyed.path) is Outcome.NOT_DONE:
        return
    body = None if response.streaming else response.content
    identity, result = keyed.without_caller().seal(status, headers, body, os.urandom(NONCE_SIZE))
    yield from exchange.claim.also_done(identity, result)
