"""Config from one center to many nodes: versioned, pushed, acknowledged and repaired."""

from onceward.config.blocking import Agent
from onceward.config.bundle import Config

__all__ = ["Agent", "Config"]
