"""For your own tests: see what was sent, deliver a message, and crash at each point."""

from onceward.testing.crashes import Crash, crash_points
from onceward.testing.messages import deliver, sent
from onceward.testing.transactions import join_transaction

__all__ = ["Crash", "crash_points", "deliver", "join_transaction", "sent"]
