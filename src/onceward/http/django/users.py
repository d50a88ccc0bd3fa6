"""The default caller: the user whom earlier middleware has authenticated."""

from typing import Any

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.signals import user_logged_in

from onceward.http.responses import Refusal
from onceward.http.rules import KeyedHead, User
from onceward.keys.identity import digest

_SIGNED_IN_BY = "_onceward_signed_in_by"


def signed_in_user(request: Any) -> tuple[str, str] | None:
    user = getattr(request, "user", None)
    if not (user and user.is_authenticated and getattr(user, "pk", None) is not None):
        return None
    return user.__class__.__name__, str(user.pk)  # a project may have several kinds of user


def default_caller(request: Any, head: KeyedHead) -> tuple[str, str] | None:
    """The signed-in user, if there is one. This notes in `head` how they were authenticated."""
    request._onceward_key = digest(head.key).hex()
    if not (caller := signed_in_user(request)):
        return None
    session = getattr(request, "session", {})
    if session.get(_SIGNED_IN_BY) == request._onceward_key:
        raise Refusal(
            "other-credentials",
            "This key was first used by the request that signed you in, which is not run again.",
        )
    is_by_session = str(session.get(SESSION_KEY)) == caller[1]
    head.user = User.OF_A_SESSION if is_by_session else User.OF_OTHER_MIDDLEWARE
    return caller


def _note_sign_in(request: Any, **_: object) -> None:
    """A retry would come as another caller, whose key is new, and run a second time."""
    if key := getattr(request, "_onceward_key", None):
        request.session[_SIGNED_IN_BY] = key


user_logged_in.connect(_note_sign_in)
