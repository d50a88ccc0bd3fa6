"""Names for functions and classes that do not depend on how their module was started."""

import sys
from pathlib import Path
from typing import Any


def full_name(thing: Any) -> str:
    return f"{_module_name(thing.__module__)}.{thing.__qualname__}"


def _module_name(name: str) -> str:
    """The name under which a module that is being run would be imported."""
    if name not in ("__main__", "__mp_main__"):
        return name
    module = sys.modules.get(name)
    if spec := getattr(module, "__spec__", None):
        return str(spec.name)
    if not (file := getattr(module, "__file__", None)):
        return "__main__"
    path = Path(file).absolute()
    parts = [path.stem]
    while (path := path.parent).joinpath("__init__.py").exists() and path.name:
        parts.insert(0, path.name)
    return ".".join(parts)
