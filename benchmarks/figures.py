"""What a benchmark reports, and the table and the chart of them all."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


@dataclass
class Figure:
    what: str
    ours: float
    peer: str = ""
    theirs: float = 0
    _: KW_ONLY
    target: float | None = None
    """The least ratio."""
    under: float | None = None
    """A limit for our own figure."""
    is_cost: bool = False
    """Less is better."""

    @property
    def ratio(self):
        if not (self.ours and self.theirs):
            return None
        return self.theirs / self.ours if self.is_cost else self.ours / self.theirs

    @property
    def is_missed(self):
        return self.ours >= self.under if self.under else (self.ratio or 0) < (self.target or 0)

    def cells(self):
        goal = (
            f"under {self.under:g}" if self.under else f"{self.target:.3g}" if self.target else ""
        )
        return [
            *(self.what, _number(self.ours), self.peer, _number(self.theirs) if self.peer else ""),
            f"{self.ratio:.2f}" if self.ratio else "",
            f"**{goal}, missed**" if self.is_missed else goal,
        ]


def _number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def draw(figures):
    import matplotlib.figure

    chart = matplotlib.figure.Figure(figsize=(9, 0.8 + len(figures) / 3.6), layout="constrained")
    axes, places = chart.subplots(), range(len(figures))
    labels = [f"{its.what}, beside {its.peer}: {its.ratio:.2f}".replace("`", "") for its in figures]
    axes.barh(labels, [each.ratio for each in figures], color="#9ec5e8")
    targets = [each.target or float("nan") for each in figures]
    axes.plot(targets, places, "|", color="#b2182b", markersize=13, mew=2)
    axes.axvline(1, color="0.4", linewidth=0.8)
    axes.set(xlabel="times as fast; a red mark is the target", ylim=(len(figures) - 0.4, -0.6))
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    chart.savefig(DOCS / "ratios.png", dpi=110, metadata={"Software": None})
