"""Runs the messages demo, and counts the payments that each delivery recorded."""

import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import sqlalchemy as sa
from rich.console import Console
from rich.table import Table

from onceward.demo.billing import PAYMENTS
from onceward.errors import OncewardError
from onceward.messaging import send

_ORDERS = 100
_KILLS = {20: "before", 40: "after", 60: "before", 80: "after"}


@dataclass
class Count:
    kills: int
    effects: int
    lost: int
    doubled: int


def show() -> bool:
    """Return whether each delivery kept its promise."""
    console = Console(highlight=False, markup=False)
    console.print(f"{_ORDERS} payments for each delivery, through an outbox in a SQLite file.")
    console.print("kill -9 comes before a payment is written, or between its commit and its ACK.")
    deliveries = ("at-most-once", "at-least-once", "effectively-once")
    with console.status("Consuming"), ThreadPoolExecutor() as pool:
        at_most, at_least, once = counts = list(pool.map(_count, deliveries))
    table = Table("Delivery")
    for title in ("Kills", "Effects", "Lost", "Doubled"):
        table.add_column(title, justify="right")
    for delivery, count in zip(deliveries, counts, strict=True):
        table.add_row(delivery, *map(str, vars(count).values()))
    console.print(table)
    if at_most.doubled or at_least.lost or once.lost or once.doubled:
        console.print("A delivery broke its promise.", style="bold red")
        return False
    console.print(
        f"Effectively once: each of {_ORDERS} payments had one effect.", style="bold green"
    )
    return True


def _count(delivery: str) -> Count:
    with tempfile.TemporaryDirectory(prefix="onceward-demo-") as folder:
        engine = sa.create_engine(url := f"sqlite:///{folder}/shop.db")
        with engine.begin() as db:
            PAYMENTS.create(db)
            for order in range(_ORDERS):
                send(db, "payments", {"order": order, "kill": _KILLS.get(order)})
        command = [sys.executable, "-m", "onceward.demo.billing", url, delivery, folder]
        kills = 0
        while code := subprocess.run(command, check=False).returncode:
            kills += 1
            if code != -signal.SIGKILL or kills > len(_KILLS):
                raise OncewardError(f"a demo consumer ended with the exit code {code}")
        with engine.connect() as db:
            paid = Counter(db.scalars(sa.select(PAYMENTS.c.order_id)))
        engine.dispose()
    return Count(kills, paid.total(), _ORDERS - len(paid), sum(n > 1 for n in paid.values()))
