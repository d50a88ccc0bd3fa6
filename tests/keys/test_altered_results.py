"""Whoever can write to the store cannot make a replay run code."""

import enum
import sys
from dataclasses import dataclass

import msgspec
import pydantic
import pytest

import onceward
from tests.keys.replays import replay_of_stored

ran = []


class Tool:
    def __init__(self, *args, **kwargs):
        ran.append("constructor")

    __setstate__ = __init__


@dataclass
class Temporary:
    path: str

    def __del__(self):
        ran.append("finalizer")


@dataclass
class Command:
    line: str

    def __call__(self):
        ran.append("call")


class Hooked(msgspec.Struct):
    line: str

    def __post_init__(self):
        ran.append("post_init")


class Open(enum.Enum):
    KNOWN = 1

    @classmethod
    def _missing_(cls, value):
        ran.append("missing")


@dataclass
class Setting:
    def __post_init__(self):
        ran.append("post_init")

    line = property(lambda self: "", lambda self, value: ran.append("setter"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("this.Anything", {}),
        ("os.getpid", []),
        ("pydantic.types.ImportString", '"this"'),
        (f"{__name__}.Tool", {"line": "x"}),
        (f"{__name__}.Temporary", {"path": "x"}),
        (f"{__name__}.Command", {"line": "x"}),
        (f"{__name__}.Hooked", {"line": "x"}),
        (f"{__name__}.Open", 2),
    ],
)
def test_an_altered_record_runs_no_code_and_imports_nothing(new_store, name, content):
    assert pydantic.ImportString
    store = new_store("sqlite")
    for tag in ("object", "unannotated", "dict subclass", "mapped"):
        with pytest.raises(onceward.ResultNotStored):
            replay_of_stored(store, {"$": tag, "class": name, "v": content})
    assert (ran, "this" in sys.modules) == ([], False)


def test_an_altered_row_with_too_few_values_is_refused(new_store):
    with pytest.raises(onceward.ResultNotStored):
        replay_of_stored(new_store("sqlite"), {"$": "sqlite3.Row", "names": ["a", "b"], "v": [1]})


def test_an_altered_record_calls_no_setter(new_store):
    tree = {"$": "object", "class": f"{__name__}.Setting", "v": {"line": "x"}}
    assert type(replay_of_stored(new_store("sqlite"), tree)) is Setting
    assert ran == []
