"""The operator, who retries dead letters and settles stuck runs, with our command."""

import contextlib
import io
import json
import re
import time
from collections import Counter, defaultdict
from pathlib import Path

import sqlalchemy as sa
import typer.main

from drill import shop
from onceward import OncewardError, cli

# A consumer that was paused just before its request sends it when it goes on.
_RELEASE_AFTER = 10
_ONCEWARD = typer.main.get_command(cli.app)


def run_operator(folder, database, keys):
    operator = Operator(folder, database, keys, _RELEASE_AFTER)
    while True:
        with contextlib.suppress(OncewardError, sa.exc.OperationalError):  # a server is down
            operator.settle_stuck_runs()
            operator.retry_dead_letters()
        time.sleep(1)


class Operator:
    def __init__(self, folder, database, keys, release_after):
        self._folder, self._release_after = Path(folder), release_after
        self._database, self._keys = ("--store", database), ("--store", keys)
        self._engine = sa.create_engine(database, poolclass=sa.NullPool)
        self._ledgers, self._bytes_read, self._first_seen = defaultdict(dict), Counter(), {}
        for book in ("unknowns", "dead-letters", "stuck-runs"):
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

    def settle_stuck_runs(self):
        """Ask the provider about each stuck run's unknown call. Return whether there were any."""
        stuck = _json("runs", "list", "--state", "stuck", *self._database)
        for run in stuck:
            steps = _json("runs", "show", "--id", run["id"], *self._database)["steps"]
            for step in (each for each in steps if "unknown" in (each["state"], each["undo"])):
                book = "refunds" if step["undo"] else "payments"
                entry = self._look_up(book, run["key"])
                # A release need not wait, since the provider ignores a paused caller's request.
                how = ("resolve", "--result", json.dumps(entry)) if entry else ("release",)
                # It is refused if a paused caller has reported the outcome meanwhile.
                if not _invoke("keys", *how, "--id", step["key_id"], *self._database)[0]:
                    self._write("stuck-runs", [run | {"unknown": book, "how": how[0]}])
        return bool(stuck)

    def _settle_unknowns(self, order_ids):
        """Ask the provider about these orders' unknown charges, and tell onceward."""
        listed = _json("keys", "list", "--state", "unknown", *self._keys)
        for key in (each for each in listed if each["key"] in order_ids):
            charge, now = self._look_up("charges", key["key"]), time.monotonic()
            if key["id"] not in self._first_seen:
                self._first_seen[key["id"]] = now
                self._write("unknowns", [key | {"was_charged": charge is not None}])
            if charge is not None or now >= self._first_seen[key["id"]] + self._release_after:
                del self._first_seen[key["id"]]
                how = ("resolve", "--result", str(charge["charge"])) if charge else ("release",)
                _command("keys", *how, "--id", key["id"], *self._keys)

    def _look_up(self, book, order_id):
        """Return the order's entry in one of the provider's ledgers, if it has one."""
        with open(self._folder / f"{book}.jsonl", "rb") as ledger:
            ledger.seek(self._bytes_read[book])
            for line in ledger.read().split(b"\n")[:-1]:  # the provider may be writing the last
                entry = json.loads(line)
                self._ledgers[book][entry["order_id"]] = entry
                self._bytes_read[book] += len(line) + 1
        return self._ledgers[book].get(order_id)

    def _write(self, book, entries):
        with open(self._folder / f"{book}.jsonl", "ab", buffering=0) as file:
            for entry in entries:
                file.write(json.dumps(entry).encode() + b"\n")


def _order_that(cause, letter):
    found = re.search(rf"(O-\d+) {re.escape(cause)}", letter["error"])
    return found and found[1]


def _invoke(*words):
    """Return the command's exit code, its output and its errors."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            _ONCEWARD(list(words))
        except SystemExit as ending:
            return ending.code, out.getvalue(), err.getvalue()


def _command(*words):
    code, out, err = _invoke(*words)
    assert not code, err
    return out


def _json(*words):
    return json.loads(_command(*words, "--json"))
