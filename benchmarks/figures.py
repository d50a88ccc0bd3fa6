"""What a benchmark reports, and the table of them all."""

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
    is_cost: bool = False
    """Less is better."""
    is_alike: bool = True
    """Both sides do the same job, so their ratio means something."""

    def cells(self):
        ratio = ""
        if self.is_alike and self.ours and self.theirs:
            ratio = f"{self.theirs / self.ours if self.is_cost else self.ours / self.theirs:.2f}"
        theirs = _number(self.theirs) if self.peer else ""
        return self.what, _number(self.ours), self.peer, theirs, ratio


def _number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
