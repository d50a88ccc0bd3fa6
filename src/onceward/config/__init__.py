"""Versioned sets of files that a center sends to many nodes, which acknowledge or reject each."""

from onceward.config.blocking import Agent
from onceward.config.bundle import Config

__all__ = ["Agent", "Config"]
