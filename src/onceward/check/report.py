"""The cases, their verdicts, and the exit code that follows from them."""

import enum
from dataclasses import dataclass, field

CASES = {
    "repeat": "The same request again",
    "concurrent": "Duplicates at the same moment",
    "other-body": "The same key, another body",
    "other-credentials": "The same key, other credentials",
    "lost-reply": "A retry after a lost reply",
    "kill-after": "kill -9 as the effect shows",
    "kill-before": "kill -9 on the way to the effect",
}


class Verdict(enum.StrEnum):
    """What a case showed, from the worst to the best."""

    DOUBLED = "doubled"
    LOST = "lost"
    LEAKED = "leaked"
    BLOCKED = "blocked"
    NOT_SHOWN = "not shown"
    NO_ANSWER = "no answer"
    SKIPPED = "skipped"
    OK = "ok"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)

    @property
    def is_failure(self) -> bool:
        return self in (Verdict.DOUBLED, Verdict.LOST, Verdict.LEAKED)

    @property
    def is_undecided(self) -> bool:
        return self in (Verdict.BLOCKED, Verdict.NOT_SHOWN)


_SUMMARIES = {
    Verdict.DOUBLED: "An effect was doubled",
    Verdict.LOST: "An effect was lost",
    Verdict.LEAKED: "Another caller was given the stored response",
    Verdict.BLOCKED: "A key was still blocked when the time ran out, and may yet run again",
    Verdict.NOT_SHOWN: "A case could not be exercised",
    Verdict.NO_ANSWER: "The client never got an answer, but nothing was doubled",
    Verdict.SKIPPED: "Skipped",
}


@dataclass(frozen=True)
class Result:
    case: str
    verdict: Verdict
    detail: str
    steps: list[str] = field(default_factory=list)
    """How to repeat it, if something went wrong."""


@dataclass(frozen=True)
class Report:
    results: list[Result]
    seconds: float

    @property
    def outcome(self) -> str:
        if any(result.verdict.is_failure for result in self.results):
            return "failed"
        is_undecided = any(result.verdict.is_undecided for result in self.results)
        return "undecided" if is_undecided else "passed"

    @property
    def exit_code(self) -> int:
        return {"passed": 0, "failed": 1, "undecided": 3}[self.outcome]

    @property
    def summary(self) -> list[str]:
        lines = ["No effect was doubled or lost."] if self.outcome == "passed" else []
        for verdict, words in _SUMMARIES.items():
            if cases := [result.case for result in self.results if result.verdict is verdict]:
                lines.append(f"{words}: {', '.join(cases)}.")
        return lines
