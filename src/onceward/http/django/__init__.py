"""Idempotency keys for Django, under WSGI and ASGI. The options are in the setting ONCEWARD."""

from onceward.http.django.middleware import IdempotencyMiddleware

__all__ = ["IdempotencyMiddleware"]
