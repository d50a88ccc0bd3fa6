"""How `onceward config publish` gets from its command line to checked files."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from onceward.errors import InvalidConfig

if TYPE_CHECKING:
    from onceward.config.publishing.sources import Sources

# No argument can hold a NUL, so it marks a `--no-check` that was given no value.
_BARE = "\0"
_MAX_LISTED = 5


class PublishCommand(TyperCommand):
    """Lets `--no-check` stand with or without `=FILE`, which Typer has no option type for.

    A bare one gets a value: `_BARE`, and the arguments that follow it, joined by `_BARE`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if not getattr(each, "is_flag", True)]
        takes_value = {name for each in options for name in each.opts}
        words, at = list(args), 0
        while at < len(words) and words[at] != "--":
            if words[at] == "--no-check":
                following = takewhile(lambda word: not word.startswith("-"), words[at + 1 :])
                words[at] += f"={_BARE}{_BARE.join(following)}"
            at += 2 if words[at] in takes_value else 1
        return super().parse_args(ctx, words)


def read_files(paths: Sequence[Path], *, no_check: Sequence[str], follow_links: bool) -> "Sources":
    """Read and check the files to publish, and say which were left out or could not be checked."""
    from onceward.config.publishing import checks
    from onceward.config.publishing.sources import Sources

    paths, names, checks_any = _read_no_check(paths, no_check)
    try:
        sources = Sources(paths, follow_links=follow_links)
        skipped = sources.masked | _files_named(names, sources)
        files = {path: data for path, data in sources.files.items() if path not in skipped}
        unjudged = checks.check(files, sources.origins) if checks_any else {}
    except InvalidConfig as error:
        raise InvalidConfig(_printable(str(error))) from None
    _say("Left out", sources.left_out)
    for reason, origins in unjudged.items():
        _say(f"Not checked ({reason}):", origins)
    return sources


def _read_no_check(
    paths: Sequence[Path], values: Sequence[str]
) -> tuple[list[Path], list[str], bool]:
    """Return the paths to publish, the names to skip, and whether to check the rest."""
    names, checks_any = [value for value in values if not value.startswith(_BARE)], True
    for following in (value.split(_BARE)[1:] for value in values if value.startswith(_BARE)):
        meant = _meant_as_names([word for word in following if word], paths)
        if not meant:
            _refuse_if_ambiguous(Path(following[0]), paths)
        paths = list((Counter(paths) - Counter(set(map(Path, meant)))).elements())
        names += meant
        checks_any = checks_any and bool(meant)
        _say("--no-check applies only to", meant)
    return list(paths), names, checks_any


def _meant_as_names(following: list[str], paths: Sequence[Path]) -> list[str]:
    """Return the arguments after a bare `--no-check` that are its values, and not more paths.

    These are the ones that another path already publishes, and those that are not on disk.
    """
    counts = Counter(map(os.path.abspath, paths))
    words = [word for word in following if os.path.abspath(word) in counts]  # one may be NAME

    def among(others: set[Path]) -> list[str]:
        folders = set(map(os.path.realpath, others))
        return [
            word
            for word in words
            if counts[place := os.path.abspath(word)] > 1
            or (others and not os.path.lexists(word))
            or not folders.isdisjoint(map(os.path.realpath, Path(place).parents))
        ]

    meant = among({path for path in paths if os.path.lexists(path)})
    # In `--no-check src src/a`, both are paths: the first is not a value, and it holds the second.
    return meant if meant[:1] == words[:1] else among(set(paths) - set(map(Path, words)))


def _refuse_if_ambiguous(first: Path, paths: Sequence[Path]) -> None:
    """Refuse a path after a bare `--no-check` that is also a published path of another one."""
    if first in paths and first.parts and not first.is_absolute() and ".." not in first.parts:
        for folder in paths:
            if folder != first and os.path.lexists(folder / first):
                raise typer.BadParameter(
                    _printable(
                        f"write --no-check={first} to skip the check of {folder / first}, or put "
                        f"--no-check last to publish ./{first} too and check nothing"
                    ),
                    param_hint="--no-check",
                )


def _files_named(names: Sequence[str], sources: "Sources") -> set[str]:
    matches = sources.matching(names) if names else {}
    for name, found in matches.items():
        if not found:
            alike = [path for path in sources.files if Path(path).name == Path(name).name]
            hint = f": did you mean --no-check={alike[0]}?" if alike else ""
            raise InvalidConfig(f"--no-check={name} names no file that is being published{hint}")
    return set().union(*matches.values())


def _say(what: str, paths: Sequence[Path | str]) -> None:
    if paths:
        more = f" and {len(paths) - _MAX_LISTED:,} more" * (len(paths) > _MAX_LISTED)
        typer.echo(_printable(f"{what} {', '.join(map(str, paths[:_MAX_LISTED]))}{more}"), err=True)


def _printable(text: str) -> str:
    from onceward.keys.identity import readable

    return readable(os.fsencode(text))
