"""How `onceward config publish` gets from its command line to checked files."""

import os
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
    """Read and check the files to publish, and say which were left out."""
    from onceward.config.publishing import checks
    from onceward.config.publishing.sources import Sources
    from onceward.keys.identity import readable

    try:
        sources = Sources(paths, follow_links=follow_links)
        if not no_check:
            checks.check(sources.files, sources.origins)
    except InvalidConfig as error:
        raise InvalidConfig(readable(os.fsencode(str(error)))) from None
    for path in sources.left_out:
        typer.echo(f"Left out {readable(os.fsencode(path))}", err=True)
    return sources
