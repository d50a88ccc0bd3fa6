"""An Alembic plugin that keeps a project's autogenerate from dropping onceward's tables.

Alembic loads it through an entry point in pyproject.toml, while Alembic itself is being imported.
"""

from typing import Any

from alembic.util import DispatchPriority, PriorityDispatchResult

from onceward.storage import include_name


def setup(plugin: Any) -> None:
    plugin.add_autogenerate_comparator(_hide_our_tables, "schema", priority=DispatchPriority.FIRST)


def _hide_our_tables(context: Any, *_: object) -> PriorityDispatchResult:
    """Add a filter before the tables are compared.

    Taking the drops out afterwards would leave "Detected removed table" in Alembic's log.
    """
    their_filters = context.run_object_filters

    def is_included(item: Any, name: str, type_: str, reflected: bool, declared: Any) -> bool:
        # A table that the project declares is the project's to manage, whatever its name.
        if reflected and declared is None and not include_name(name, type_, {}):
            return False
        return bool(their_filters(item, name, type_, reflected, declared))

    context.run_object_filters = is_included
    return PriorityDispatchResult.CONTINUE
