"""Sending messages in the transactions of Django's ORM."""

import contextlib
from collections.abc import Mapping

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from onceward import messaging


def send(
    topic: str,
    body: object,
    *,
    partition_key: object = None,
    id: object = None,
    headers: Mapping[str, str] | None = None,
    notify: bool = True,
    using: str = DEFAULT_DB_ALIAS,
) -> str:
    """Send a message if and only if the transaction on `using` commits, and return its id."""
    db = connections[using]
    with contextlib.nullcontext() if db.in_atomic_block else transaction.atomic(using):
        return messaging.send(
            db, topic, body, partition_key=partition_key, id=id, headers=headers, notify=notify
        )
