"""A simulation of 1,000 clients that meet a 10 s outage: the load on their server."""

import heapq
import itertools
import random
from collections import Counter
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import print_table
from onceward.flow import Step
from onceward.http.client.decisions import Delivery, Retrier, Wire

CLIENTS = 1000
REQUESTS_A_SECOND = 2  # from each client, at random times
DOWN, UP, END = 5.0, 15.0, 40.0
REPLY_TAKES = 0.005
BIN = 0.1
SHARED = {"attempts": 10, "delay": 0.2}
POLICIES = {
    "fixed": {"backoff": "fixed", "budget": None},
    "exponential": {"backoff": "exponential", "budget": None},
    "jittered": {"budget": None},
    "jittered, with the budget": {},
}
CHART = Path(__file__).parent.parent / "docs" / "outage.png"


class Message:
    """A request or a response."""

    method, url = "POST", "http://shop.test/orders"

    def __init__(self, status_code=None):
        self.status_code, self.headers = status_code, {}


class SimulatedWire(Wire):
    """Its steps are only labels: `simulate` carries them out, on a clock of its own."""

    body, errors = b"", ()

    def __init__(self):
        self.request, self.mark = Message(), {}

    def send(self, limit):
        return Step("send", None)

    def close(self, response):
        return Step("close", None)

    def peek(self, response):
        raise AssertionError("these responses have no body")


def simulate(options):
    """The clients' real decisions. Returns the requests in each bin, and each final status."""
    random.seed(1)
    arrivals, order, events = random.Random(2), itertools.count(), []
    for _ in range(CLIENTS):
        retrier, now = Retrier(**SHARED, **options), 0.0
        while (now := now + arrivals.expovariate(REQUESTS_A_SECOND)) < END:
            delivery = Delivery(retrier, SimulatedWire())
            events.append((now, next(order), delivery, delivery.begin(), None))
    heapq.heapify(events)
    load, endings = Counter(), Counter()
    while events:
        now, _, delivery, flow, outcome = heapq.heappop(events)
        try:
            step = flow.send(outcome)
        except StopIteration as stop:
            delivery.read(stop.value)
            endings[stop.value.status_code] += 1
            continue
        if step.sync == "send":
            load[int(now / BIN)] += 1
            now, outcome = now + REPLY_TAKES, Message(503 if DOWN <= now < UP else 201)
        else:
            now, outcome = now + sum(step.args), None
        heapq.heappush(events, (now, next(order), delivery, flow, outcome))
    return [load[n] / BIN for n in range(round(END / BIN))], endings


def draw(loads, target):
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(DOWN, UP, color="0.93", label="the server answers 503")
    for name, load in loads.items():
        axes.plot([n * BIN for n in range(len(load))], load, label=name, linewidth=1.3)
    axes.set(xlabel="seconds", ylabel="requests a second at the server", xlim=(0, END), ylim=0)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(target, dpi=110, metadata={"Software": None})


def main():
    usual, loads, rows = CLIENTS * REQUESTS_A_SECOND, {}, []
    for name, options in POLICIES.items():
        loads[name], endings = simulate(options)
        load, up = loads[name], round(UP / BIN)
        ratios = (max(load), sum(load[up - 10 : up]) / 10, sum(load[up : up + 10]) / 10)
        extra = sum(load) * BIN - endings.total()
        rows.append([name, *(f"{r / usual:.1f}" for r in ratios), extra, float(endings[503])])
    head = ["peak", "last second down", "first second up", "retries", "requests given up"]
    print_table(["", *head], rows)
    draw(loads, CHART)
