"""Judging a drill from the client's history and the ledgers. It uses nothing of onceward's.

python -m drill.checker FOLDER judges a folder that a drill has left.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

STAGES = ("debits", "charges", "settlements")


def read(folder, name):
    return [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]


def violations(folder):
    """A list of (kind, what)."""
    history = {order["order_id"]: order for order in read(folder, "history")}
    effects = {stage: defaultdict(list) for stage in STAGES}
    for stage in STAGES:
        for effect in read(folder, stage):
            effects[stage][effect["order_id"]].append(effect)
    found = [
        ("invented", f"{order_id} in {stage}")
        for stage in STAGES
        for order_id in effects[stage].keys() - history.keys()
    ]
    for order_id, order in history.items():
        found += _of_order(order, *(effects[stage].get(order_id, []) for stage in STAGES))
    found += _of_service(read(folder, "plan")[0], history) + _of_sequence(folder, effects)
    return found + _of_money(folder, history, effects) + _of_unknowns(folder)


def _of_service(plan, history):
    """A shop that sells nothing doubles nothing."""
    missing = [("unplaced", f"O-{n}") for n in range(plan["orders"]) if f"O-{n}" not in history]
    insisted = (order for order in history.values() if order["insisted"])
    return missing + [("refused", order["order_id"]) for order in insisted if not order["receipt"]]


def _of_sequence(folder, effects):
    """An account's orders settle as they came, also those that were dead letters."""
    latest, found = {}, []
    for settlement in sorted(read(folder, "settlements"), key=lambda each: each["id"]):
        for debit in effects["debits"].get(settlement["order_id"], [])[:1]:
            if debit["id"] < latest.get(debit["account"], 0):
                found.append(("reordered", debit["order_id"]))
            latest[debit["account"]] = debit["id"]
    return found


def _of_order(order, debits, charges, settlements):
    order_id, is_acknowledged = order["order_id"], order["receipt"] is not None
    # An order that was never acknowledged may have happened, but then all the way.
    must_happen = is_acknowledged or debits or charges or settlements
    for stage, effects in zip(STAGES, (debits, charges, settlements), strict=True):
        if len(effects) > 1:
            yield "doubled", f"{order_id} in {stage}"
        if must_happen and not effects:
            yield "lost", f"{order_id} in {stage}"
        if any(effect["cents"] != order["cents"] for effect in effects):
            yield "altered", f"{order_id} in {stage}"
    if any(effect["account"] != order["account"] for effect in debits + settlements):
        yield "altered", f"the account of {order_id}"
    if is_acknowledged and debits and order["receipt"] not in [debit["id"] for debit in debits]:
        yield "altered", f"the receipt of {order_id}"
    if {each["charge"] for each in settlements} - {each["charge"] for each in charges}:
        yield "altered", f"the charge number of {order_id}"


def _of_money(folder, history, effects):
    """Each account has paid for its orders once, and the provider has all that they paid."""
    spent, count = Counter(), Counter()
    for order in (history[order_id] for order_id in effects["debits"].keys() & history.keys()):
        spent[order["account"]] += order["cents"]
        count[order["account"]] += 1
    opening = {account["id"]: account for account in read(folder, "opening")}
    found, paid = [], 0
    for account in read(folder, "accounts"):
        before = opening.pop(account["id"])
        paid += (less := before["balance"] - account["balance"])
        if (less, account["version"] - before["version"]) != (
            spent[before["id"]],
            count[before["id"]],
        ):
            found.append(("money", f"the account {account['id']}"))
    received = sum(each["cents"] for charges in effects["charges"].values() for each in charges)
    if paid != received or opening:
        found.append(("money", f"the accounts paid {paid}, and the provider got {received}"))
    return found


def _of_unknowns(folder):
    """Each order that the shop gave up on as unknown was on the operator's list of keys."""
    given_up = {each["unknown_order"] for each in read(folder, "dead-letters")} - {None}
    listed = {each["key"] for each in read(folder, "unknowns")}
    return [("unlisted", order_id) for order_id in given_up - listed]


if __name__ == "__main__":
    found = violations(sys.argv[1])
    print(*(f"{kind}: {what}" for kind, what in found), f"{len(found)} violations", sep="\n")
    sys.exit(bool(found))
