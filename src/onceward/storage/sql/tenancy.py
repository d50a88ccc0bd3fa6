"""A handler may turn to its tenant's schema or role, but our rows stay where they were."""

import contextlib
from collections.abc import Callable

from sqlalchemy import Connection, func, select

_SETTINGS = ("search_path", "role")
_SHOW = "SELECT " + ", ".join(f"current_setting('{name}')" for name in _SETTINGS)
_OF_THE_SESSION = "onceward_settings"


def note_session(connection: Connection) -> None:
    """Before the transaction, whose hooks may hide the session's settings with `SET LOCAL`."""
    if connection.dialect.name == "postgresql" and _OF_THE_SESSION not in connection.info:
        with contextlib.closing(connection.connection.cursor()) as cursor:
            cursor.execute(_SHOW)
            settings = dict(zip(_SETTINGS, cursor.fetchone() or (), strict=True))
        # Left open, the transaction would refuse a change of isolation level. A checkout hook may
        # have set something in it.
        connection.connection.commit()
        connection.info[_OF_THE_SESSION] = settings


def restorer(connection: Connection) -> Callable[[], None]:
    translation = connection.get_execution_options().get("schema_translate_map")
    usual = _settings(connection)

    def restore() -> None:
        connection.execution_options(schema_translate_map=translation)
        if changed := usual.items() - _settings(connection).items():
            # Deferred triggers run now, under the settings that their handler chose.
            connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
        for name, value in changed:
            lasting = connection.info[_OF_THE_SESSION][name]
            connection.execute(select(func.set_config(name, lasting, False)))
            connection.execute(select(func.set_config(name, value, True)))

    return restore


def _settings(connection: Connection) -> dict[str, str]:
    if connection.dialect.name != "postgresql":
        return {}
    return dict(zip(_SETTINGS, connection.exec_driver_sql(_SHOW).one(), strict=True))
