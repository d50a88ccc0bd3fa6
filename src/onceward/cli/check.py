"""`onceward check`."""

import os
import time
from typing import TYPE_CHECKING, Annotated

import typer

from onceward.cli.options import Json, fail, option, span
from onceward.cli.printing import print_json, print_rows

if TYPE_CHECKING:
    from onceward.check.report import Report


def check(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="The endpoint, such as http://127.0.0.1:8000/pay.")
    ],
    start: Annotated[str, option("CMD", "A shell line that runs the server in the foreground.")],
    count: Annotated[str, option("CMD", "A shell line that prints how many effects exist.")],
    data: Annotated[
        str | None, option("JSON", "The body. Here and in URL, {key} stands for the key.")
    ] = None,
    header: Annotated[
        list[str] | None, option("H", "A header to send, as 'Name: value'; repeat it.")
    ] = None,
    as_json: Json = False,
    method: Annotated[str, option("VERB", "The request's method.")] = "POST",
    key_header: Annotated[str, option("FIELD", "Where the key goes.")] = "Idempotency-Key",
    other_data: Annotated[
        str | None, option("JSON", "Another valid body. [default: --data with one value changed]")
    ] = None,
    other_header: Annotated[
        list[str] | None,
        option("H", "A second caller's credentials; repeat it. [default: made-up ones]"),
    ] = None,
    skip: Annotated[list[str] | None, option("CASE", "A case not to run; repeat it.")] = None,
    within: Annotated[str, option("SPAN", "How long the cases may take in all.")] = "54s",
    allow_remote: Annotated[
        bool, typer.Option("--allow-remote", help="Accept a URL that is not loopback.")
    ] = False,
) -> None:
    """Test whether any API doubles or loses effects.

    It starts the server, sends it repeats and duplicates, loses its replies, kills it, and counts.
    The effects are real, so use a test database. It exits with 0 if the API passed, 1 if it
    failed, and 3 if a case could not be decided.
    """
    if os.name != "posix":
        fail("onceward check needs SIGSTOP, which Windows lacks: run it under WSL")
    from onceward.check import cases
    from onceward.check.report import CASES
    from onceward.check.request import Request

    for name, line in (("--start", start), ("--count", count)):
        if not line.strip():
            raise typer.BadParameter("give a shell line", param_hint=name)
    if not set(skip or ()) < set(CASES):
        raise typer.BadParameter(f"give some of {', '.join(CASES)}", param_hint="--skip")
    if (seconds := span(within, "--within").total_seconds()) < 1:
        raise typer.BadParameter("give at least 1s", param_hint="--within")
    request = Request.parse(
        url,
        method=method,
        headers=header or (),
        data=data,
        key_header=key_header,
        allow_remote=allow_remote,
    )
    other_body = None if other_data is None else request.with_body(other_data, "--other-data")
    if other_body and other_body.has_body_of(request):
        raise typer.BadParameter("it must differ from --data", param_hint="--other-data")
    other_caller = request.with_headers(other_header, "--other-header") if other_header else None
    if other_caller and set(other_caller.headers) == set(request.headers):
        raise typer.BadParameter("it must differ from --header", param_hint="--other-header")

    began = time.monotonic()
    report = cases.check(
        cases.Plan(request, start, count, seconds, other_body, other_caller, set(skip or ())),
        lambda doing: typer.echo(f"{time.monotonic() - began:5.1f} s  {doing}", err=True),
    )
    (_print_as_json if as_json else _print_as_text)(report)
    raise typer.Exit(report.exit_code)


def _print_as_json(report: "Report") -> None:
    from onceward.check.report import CASES

    cases = [{**vars(result), "title": CASES[result.case]} for result in report.results]
    summary, seconds = " ".join(report.summary), round(report.seconds, 1)
    print_json({"outcome": report.outcome, "summary": summary, "seconds": seconds, "cases": cases})


def _print_as_text(report: "Report") -> None:
    from onceward.check.report import CASES, Verdict

    def colour(case: str) -> str | None:
        verdict = next((each.verdict for each in report.results if each.case == case), None)
        if verdict in (None, Verdict.OK):
            return None
        return "red" if verdict and verdict.is_failure else "yellow"

    rows = [
        (each.case, each.verdict.upper() if each.verdict.is_failure else each.verdict, each.detail)
        for each in report.results
    ]
    typer.echo(err=True)
    print_rows(("CASE", "VERDICT", "WHAT HAPPENED"), rows, lambda row: colour(row[0]))
    for result in report.results:
        if result.steps:
            typer.secho(f"\n{CASES[result.case]} ({result.case}). To repeat it:", bold=True)
            for number, step in enumerate(result.steps, 1):
                typer.echo(f"  {number}. {step}")
    typer.echo(f"\n{report.outcome.capitalize()}. " + "\n".join(report.summary))
