"""Keys as the command prints them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from onceward.cli.printing import print_rows, short_span
from onceward.http import responses, sealing
from onceward.keys import stored
from onceward.keys.lifecycle import State
from onceward.keys.records import Record
from onceward.runtime.durations import iso

# A key runs for long past two of its leases, or past this many seconds.
_LONG_RUNNING = 60


def summary(record: Record) -> dict[str, Any]:
    return {
        "id": record.identity.id.hex(),
        "name": record.identity.name,
        "key": record.identity.key,
        "state": str(record.outcome),
        "error": record.cause,
        "age_seconds": round(_age(record), 3),
        "long_running": _runs_long(record),
        "started_at": iso(record.started_at),
        "updated_at": iso(record.updated_at),
        "lease_until": record.lease_until and iso(record.lease_until),
        "expires_at": record.expires_at and iso(record.expires_at),
    }


def details(record: Record) -> dict[str, Any]:
    fields, result = summary(record), record.result
    if result[:1] in (stored.VALUE, stored.JSON):
        return fields | {"result": msgspec.json.decode(result[1:])}
    if envelope := sealing.envelope_in(result):  # which only a repeat of the request can open
        sealed = {"result": {"status": envelope.status, "sealed": True}}
        return fields | (sealed if record.state is State.DONE else {})
    if response := responses.load(result):
        headers = [[part.decode("latin-1") for part in pair] for pair in response.headers]
        body = response.body.decode(errors="backslashreplace")
        return fields | {"result": {"status": response.status, "headers": headers, "body": body}}
    return fields | ({"result_not_stored": stored.reason_in(result)} if result else {})


def choice(record: Record) -> str:
    return f"--id {record.identity.id.hex()}  {record.identity.name}  {record.outcome}"


def tally(records: Sequence[Record]) -> str:
    counts = Counter((record.identity.name, record.cause) for record in records)
    return "\n".join(f"{n:>7}  {name}  {cause}" for (name, cause), n in counts.most_common())


def print_table(records: Sequence[Record]) -> None:
    head = ("STATE", "AGE", "NAME", "KEY", "NOTE")
    rows = [
        (str(r.outcome), short_span(_age(r)), r.identity.name, r.identity.key, _note(r))
        for r in records
    ]
    print_rows(head, rows, _colour)


def _colour(row: Sequence[str]) -> str | None:
    return "red" if row[0] == "running" and row[4] else {"unknown": "yellow"}.get(row[0])


def _note(record: Record) -> str:
    return "RUNNING FOR LONG" if _runs_long(record) else record.cause or ""


def _age(record: Record) -> float:
    return max(record.read_at - record.started_at, 0)


def _runs_long(record: Record) -> bool:
    if record.state is not State.RUNNING or record.lease_until is None:
        return False
    lease = record.lease_until - record.updated_at
    return _age(record) > min(2 * lease, _LONG_RUNNING)
