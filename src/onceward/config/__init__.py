"""Versioned sets of files that a center sends to many nodes, which acknowledge or reject each."""

from onceward.config.blocking import Agent
from onceward.config.bundle import Config
from onceward.config.reader import Folder

__all__ = ["Agent", "Config", "Folder"]
