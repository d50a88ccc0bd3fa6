"""The table of the inbox's states."""

import pytest
import sqlalchemy as sa

from onceward.messaging.lifecycle import Event, State, permits, rows_permitting
from onceward.messaging.tables import INBOX


def test_nothing_reopens_a_done_message_and_only_an_operator_a_dead_one():
    assert [event for event in Event if permits(event, State.DONE)] == []
    assert [event for event in Event if permits(event, State.DEAD)] == [Event.RETRY, Event.DROP]


@pytest.mark.parametrize("event", Event)
def test_the_sql_condition_agrees_with_the_table(event):
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as db:
        INBOX.create(db)
        db.execute(INBOX.insert(), [{"id": each.encode(), "state": each.value} for each in State])
        found = set(db.scalars(sa.select(INBOX.c.state).where(rows_permitting(event))))
    assert found == {state for state in State if permits(event, state)}
