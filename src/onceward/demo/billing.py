"""The messages demo's consumer, which kills itself once for each message that asks for it."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from onceward.messaging import Consumer, Message

PAYMENTS = sa.Table("payments", sa.MetaData(), sa.Column("order_id", sa.String(64)))


def is_killed(message: Message, when: str, folder: Path) -> bool:
    with contextlib.suppress(FileExistsError):
        if message.json()["kill"] == when:
            (folder / message.id).touch(exist_ok=False)
            return True
    return False


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def consume(url: str, delivery: Any, folder: Path) -> None:
    engine = sa.create_engine(url)

    def pay(db: Session, message: Message) -> None:
        if is_killed(message, "before", folder):
            die()
        db.execute(PAYMENTS.insert(), {"order_id": message.json()["order"]})
        if is_killed(message, "after", folder):
            db.connection().info["kill"] = True

    def pay_and_commit(message: Message) -> None:
        with Session(engine) as db, db.begin():
            pay(db, message)

    @sa.event.listens_for(sa.Pool, "checkin")
    def die_between_commit_and_ack(_: object, connection: Any) -> None:
        if connection.info.get("kill"):
            die()

    handler = pay if delivery == "effectively-once" else pay_and_commit
    Consumer(
        url, "payments", handler, group="billing", store=url, delivery=delivery, lease=0.5, batch=1
    ).drain()


if __name__ == "__main__":
    consume(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
