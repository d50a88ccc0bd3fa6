"""Locks, ids and stock that processes share through a store. Async twins are in `onceward.aio`."""

from onceward.coordination.blocking import Held, Lock, Sequence, Snowflake, Stock
from onceward.coordination.entries import Reservation

__all__ = ["Held", "Lock", "Reservation", "Sequence", "Snowflake", "Stock"]
