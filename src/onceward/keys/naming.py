"""Names for functions and classes that do not depend on how their module was started."""

import functools
import inspect
import sys
from pathlib import Path
from typing import Any

_RUN = ("__main__", "__mp_main__")


def full_name(thing: Any) -> str:
    module = thing.__module__
    if module in _RUN:
        # A launcher such as cProfile is __main__ itself, but a function knows its own file.
        names = getattr(inspect.unwrap(thing), "__globals__", None)
        module = _import_name(names or vars(sys.modules["__main__"]))
    return f"{module}.{thing.__qualname__}"


def _import_name(names: dict[str, Any]) -> str:
    """The name under which a module that is being run would be imported."""
    if (spec := names.get("__spec__")) and spec.name not in _RUN:
        return str(spec.name)
    if not (file := names.get("__file__")):
        return "__main__"
    return _name_of_file(file)


@functools.cache
def _name_of_file(file: str) -> str:
    path = Path(file).resolve()
    parts = [path.stem]
    while (path := path.parent).joinpath("__init__.py").exists() and path.name:
        parts.insert(0, path.name)
    return ".".join(parts)
