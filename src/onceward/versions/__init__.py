"""SQL writes that are safe to repeat and to race. Their async twins are in `onceward.aio`."""

from onceward.versions.blocking import StateMachine, insert_once, update_versioned, upsert
from onceward.versions.conflicts import etag, if_match

__all__ = ["StateMachine", "etag", "if_match", "insert_once", "update_versioned", "upsert"]
