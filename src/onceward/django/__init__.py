"""The forms for Django's ORM. They take no `db`, and outside a transaction they open one."""

from onceward.django.consumer import Consumer
from onceward.django.keys import atomic
from onceward.django.sending import cancel, send
from onceward.django.versions import StateMachine, insert_once, update_versioned, upsert

__all__ = [
    "Consumer",
    "StateMachine",
    "atomic",
    "cancel",
    "insert_once",
    "send",
    "update_versioned",
    "upsert",
]
