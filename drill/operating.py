"""The operator, who mends the cause of each dead letter and retries it, with our command."""

import contextlib
import json
import re
import time
from pathlib import Path

import sqlalchemy as sa
from typer.testing import CliRunner

from drill import shop
from onceward import OncewardError
from onceward.cli import app

# A consumer that was paused just before its request sends it when it goes on.
_RELEASE_AFTER = 10


def run_operator(folder, database, keys):
    operator = Operator(folder, database, keys, _RELEASE_AFTER)
    while True:
        with contextlib.suppress(OncewardError, sa.exc.OperationalError):  # a server is down
            operator.retry_dead_letters()
        time.sleep(1)


class Operator:
    def __init__(self, folder, database, keys, release_after):
        self._folder, self._release_after = Path(folder), release_after
        self._database, self._keys = ("--store", database), ("--store", keys)
        self._engine = sa.create_engine(database, poolclass=sa.NullPool)
        self._charges, self._charges_read, self._first_seen = {}, 0, {}
        for book in ("unknowns", "dead-letters"):
            self._write(book, [])

    def retry_dead_letters(self):
        """Mend and retry the dead letters, and return whether there were any."""
        every = _json("dead-letters", "list", *self._database)
        if not (letters := [letter for letter in every if not letter["retrying"]]):
            return bool(every)
        unapproved, unknown = (
            {letter["id"]: _order_that(cause, letter) for letter in letters}
            for cause in (shop.UNAPPROVED, shop.UNKNOWN)
        )
        with self._engine.begin() as db:
            for order_id in filter(None, unapproved.values()):
                db.execute(shop.APPROVALS.insert(), {"order_id": order_id})
        if any(unknown.values()):
            self._settle_unknowns({*unknown.values()})
        holds = _json("messages", "holds", *self._database)
        parked = {hold["dead_letter"]: hold["parked"] for hold in holds}
        for letter in letters:
            letter |= {"unknown_order": unknown[letter["id"]], "parked": parked.get(letter["id"])}
        self._write("dead-letters", letters)
        # One whose key is still unknown fails again, and must go on holding its account.
        _command("dead-letters", "retry", *(letter["id"] for letter in letters), *self._database)
        return True

    def _settle_unknowns(self, order_ids):
        """Ask the provider about these orders' unknown charges, and tell onceward."""
        listed = _json("keys", "list", "--state", "unknown", *self._keys)
        self._read_new_charges()
        for key in (each for each in listed if each["key"] in order_ids):
            charge, now = self._charges.get(key["key"]), time.monotonic()
            if key["id"] not in self._first_seen:
                self._first_seen[key["id"]] = now
                self._write("unknowns", [key | {"was_charged": charge is not None}])
            if charge is not None or now >= self._first_seen[key["id"]] + self._release_after:
                del self._first_seen[key["id"]]
                how = ("release",) if charge is None else ("resolve", "--result", str(charge))
                _command("keys", *how, "--id", key["id"], *self._keys)

    def _read_new_charges(self):
        with open(self._folder / "charges.jsonl", "rb") as ledger:
            ledger.seek(self._charges_read)
            for line in ledger.read().split(b"\n")[:-1]:  # the provider may be writing the last
                entry = json.loads(line)
                self._charges[entry["order_id"]] = entry["charge"]
                self._charges_read += len(line) + 1

    def _write(self, book, entries):
        with open(self._folder / f"{book}.jsonl", "ab", buffering=0) as file:
            for entry in entries:
                file.write(json.dumps(entry).encode() + b"\n")


def _order_that(cause, letter):
    found = re.search(rf"(O-\d+) {re.escape(cause)}", letter["error"])
    return found and found[1]


def _command(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def _json(*words):
    return json.loads(_command(*words, "--json"))
