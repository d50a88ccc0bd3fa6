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
_MAX_DEPTH = 3  # of dependencies between a route's and `current_session`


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
        fixtures.note_request(fixture)
    return fixture


def _find(overrides: dict[Any, Any], sessions: "Sessions | None") -> Fixture | None:
    temporary = None
    for dependency, override in [*overrides.items()]:
        override = getattr(override, _REPLACED, override)
        found = [*filter(None, map(fixtures.fixture_of, _referred_to(override)))]
        if not (fixture := max(found, key=_rank, default=None)):
            continue
        if sessions and _gives_current_session(dependency) and not _gives_current_session(override):
            if fixture.session:
                return fixture
            # It would make a session outside the key's transaction. One with parameters stays,
            # since it does more than that, such as checking who calls.
            if not _has_parameters(override):
                overrides[dependency] = _replacing(override)
                return fixture
        if fixture.is_temporary and (not sessions or _is_on_database_of(sessions, fixture)):
            temporary = temporary or fixture
    return temporary


def _has_parameters(override: Callable[..., Any]) -> bool:
    """A default that is a connection or the like only binds a variable, and does not count."""
    parameters = inspect.signature(override).parameters.values()
    return not all(fixtures.fixture_of(each.default) for each in parameters)


def _is_on_database_of(sessions: "Sessions", fixture: Fixture) -> bool:
    from onceward.storage.sql.engines import address_of

    return address_of(fixture.bind.engine) == address_of(sessions.store.engine)


def _rank(fixture: Fixture) -> tuple[bool, ...]:
    """In `TestingSession(bind=connection)`, the connection counts and not the maker's engine."""
    return fixture.session is not None, fixture.is_temporary, fixture.maker is not None


def _gives_current_session(dependency: object, depth: int = _MAX_DEPTH) -> bool:
    from onceward.keys.sessions import current_session

    if dependency is current_session or not depth:
        return dependency is current_session
    functions = filter(inspect.isfunction, _referred_to(dependency))
    return any(_gives_current_session(each, depth - 1) for each in functions)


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
