"""Finds a test's database session in a FastAPI application's `dependency_overrides`.

A key is claimed before any dependency runs, and calling an override a second time could have
effects. So this only looks at the objects that each override refers to.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from onceward.storage import fixtures
from onceward.storage.fixtures import Fixture

if TYPE_CHECKING:
    from onceward.keys.sessions import Sessions

_REPLACED = "onceward_replaced"


def new_fixture(
    scope: Mapping[str, Any], app: object, sessions: "Sessions | None"
) -> Fixture | None:
    """Return the fixture that this request is to use, unless it has one already."""
    overrides = getattr(scope.get("app", app), "dependency_overrides", None)
    if not overrides or fixtures.of_request.get() or "sqlalchemy" not in sys.modules:
        return None
    from onceward.storage.fixture_transactions import prepare

    if fixture := _find(overrides, sessions):
        prepare(fixture)
    return fixture


def _find(overrides: dict[Any, Any], sessions: "Sessions | None") -> Fixture | None:
    temporary = None
    for dependency, override in [*overrides.items()]:
        override = getattr(override, _REPLACED, override)
        found = [*filter(None, map(fixtures.fixture_of, _referred_to(override)))]
        if not (fixture := max(found, key=_rank, default=None)):
            continue
        if sessions and _gives_current_session(dependency):
            if not fixture.session:  # it would make one that is outside the key's transaction
                overrides[dependency] = _replacing(override)
            return fixture
        if fixture.is_temporary:
            temporary = temporary or fixture
    return temporary


def _rank(fixture: Fixture) -> tuple[bool, ...]:
    """In `TestingSession(bind=connection)`, the connection counts and not the maker's engine."""
    return fixture.session is not None, fixture.is_temporary, fixture.maker is not None


def _gives_current_session(dependency: Callable[..., Any]) -> bool:
    from onceward.keys.sessions import current_session

    candidates = dependency, *_referred_to(dependency)
    return any(each is current_session for each in candidates)


def _replacing(override: Callable[..., Any]) -> Callable[[], Any]:
    from onceward.keys.sessions import current_session

    def session() -> Any:
        return current_session()

    setattr(session, _REPLACED, override)
    return session


def _referred_to(function: Any) -> Iterator[object]:
    """Yield the values that a function names, and their attributes that it names too."""
    values: list[Any] = []
    while isinstance(function, functools.partial):
        values += [*function.args, *function.keywords.values()]
        function = function.func
    if inspect.ismethod(function):
        values.append(function.__self__)
        function = function.__func__
    names: tuple[str, ...] = ()
    if inspect.isfunction(function := inspect.unwrap(function)):
        names = function.__code__.co_names
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                values.append(cell.cell_contents)
        values += [function.__globals__[name] for name in names if name in function.__globals__]
        values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for annotation in function.__annotations__.values():
            values += getattr(annotation, "__metadata__", ())
    for value in values:
        yield value
        for name in (*names, "dependency"):  # the last is that of a `Depends`
            yield inspect.getattr_static(value, name, None)
