"""The forms for Django's ORM. They take no `db`, and outside a transaction they open one."""

from onceward.django.keys import atomic
from onceward.django.messaging import Consumer, send

__all__ = ["Consumer", "atomic", "send"]
