"""A simulation of 1,000 clients that meet a 10 s outage: the load on their server."""

import heapq
import itertools
import random
from collections import Counter

import matplotlib.figure

from benchmarks.figures import DOCS, Figure
from onceward.http.client.decisions import Retrier, RetryLoop, Sender
from onceward.retry.budget import DEFAULT_BUDGET
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Step

TITLE = "Retries in an outage, simulated"
CLIENTS = 1000
REQUESTS_A_SECOND = 2  # from each client, in steady traffic
DOWN, UP, END = 2.0, 12.0, 25.0
REPLY_TAKES = 0.005
BIN = 0.1
SHARED = {"attempts": 10, "delay": 0.2}
POLICIES = {
    "fixed": ("fixed", None),
    "exponential": ("exponential", None),
    "jittered": ("jittered", None),
    "jittered, with the budget": ("jittered", DEFAULT_BUDGET),
}
CHART = DOCS / "outage.png"


class Message:
    """A request or a response."""

    method, url = "POST", "http://shop.test/orders"

    def __init__(self, status_code=None):
        self.status_code, self.headers, self.extensions = status_code, {}, {}


class SimulatedSender(Sender):
    """Its steps are only labels: `simulate` carries them out, on a clock of its own."""

    body, errors = b"", ()

    def __init__(self):
        self.request = Message()

    def send(self, limit):
        return Step("send", None)

    def close(self, response):
        return Step("close", None)

    def peek(self, response):
        raise AssertionError("these responses have no body")

    def is_unsent(self, error):
        raise AssertionError("this network raises no errors")


def steady(chance):
    now = 0.0
    while (now := now + chance.expovariate(REQUESTS_A_SECOND)) < END:
        yield now


def together(_):
    return [DOWN]


TRAFFIC = {
    "Two requests a second from each client": steady,
    "One request from each client, all cut off together": together,
}


def simulate(policy, traffic):
    """The clients' real decisions. Returns the requests in each bin, and each final status."""
    random.seed(1)
    backoff, budget = policy
    arrivals, order, events = random.Random(2), itertools.count(), []
    for _ in range(CLIENTS):
        retrier = Retrier(Schedule(**SHARED, backoff=backoff), budget)
        for now in traffic(arrivals):
            retries = RetryLoop(retrier, SimulatedSender())
            events.append((now, next(order), retries, retries.begin(), None))
    heapq.heapify(events)
    load, endings = Counter(), Counter()
    while events:
        now, _, retries, flow, outcome = heapq.heappop(events)
        try:
            step = flow.send(outcome)
        except StopIteration as stop:
            retries.finish(stop.value)
            endings[stop.value.status_code] += 1
            continue
        if step.sync == "send":
            load[int(now / BIN + 1e-6)] += 1
            now, outcome = now + REPLY_TAKES, Message(503 if DOWN <= now < UP else 201)
        else:
            now, outcome = now + sum(step.args), None
        heapq.heappush(events, (now, next(order), retries, flow, outcome))
    return [load[n] / BIN for n in range(round(END / BIN))], endings


MEASURES = (
    "Steady, requests a second while down",
    "Steady, peak once up",
    "Steady, requests given up",
    "All at once, peak once up",
    "All at once, requests given up",
)


def figures():
    figure, rows = (
        matplotlib.figure.Figure(figsize=(8, 6.5), layout="constrained"),
        {name: [] for name in POLICIES},
    )
    up = round(UP / BIN)
    for axes, (title, traffic) in zip(figure.subplots(2), TRAFFIC.items(), strict=True):
        axes.axvspan(DOWN, UP, color="0.93", label="the server answers 503")
        for name, policy in POLICIES.items():
            load, endings = simulate(policy, traffic)
            axes.plot([n * BIN for n in range(len(load))], load, label=name, linewidth=1.2)
            rows[name] += [max(load[up:]), float(endings[503])]
            if traffic is steady:
                rows[name].insert(0, sum(load[round(DOWN / BIN) : up]) * BIN / (UP - DOWN))
        axes.set(title=title, ylabel="requests a second", xlim=(0, END), ylim=0)
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="seconds")
    figure.axes[0].legend(frameon=False)
    figure.savefig(CHART, dpi=110, metadata={"Software": None})
    *others, default = rows.values()
    for column, what in enumerate(MEASURES):
        for name, row in zip(POLICIES, others, strict=False):
            yield Figure(what, default[column], f"{name}, no budget", row[column], is_cost=True)
