"""Versions, and an installer that runs without a center."""

import asyncio
import contextlib

from onceward.config import Config, bundle
from onceward.config.node.folder import AgentFolder
from onceward.config.node.hooks import Hooks, Rejection
from onceward.config.node.installer import FolderInstaller
from onceward.config.node.permissions import FileOptions
from tests.support.edge import files_in

V1 = {"app.conf": "v1", "gone": "1", "d/gone": "1", "file": "1", "folder/a/b": "1"}
V2 = {"app.conf": "v2", "new": "2", "e/f/new": "2", "file/a/b": "2", "folder": "2", "found": "2"}
BAD = {"app.conf": "bad"}


def config(version, files, executable=(), folders=()):
    files = {path: text.encode() for path, text in files.items()}
    return Config(version, bundle.hash_of(files), files, bundle.Layout.of(executable, folders))


class Service(Hooks):
    """A program that reads the folder at each reload, and remembers that across our crash."""

    def __init__(self, root, failing=()):
        self.root, self.failing = root, failing

    async def check(self, config, staged):
        pass

    async def reload(self, config):
        self.root.with_suffix(".loaded").write_text(repr(sorted(files_in(self.root).items())))
        if config.version in self.failing:
            raise Rejection("no")


class Node:
    """An agent that stays open, and whose heartbeats the test makes."""

    def __init__(self, root, options=None):
        self.service = Service(root, [])
        self.folder = AgentFolder(root, "app", options or FileOptions())
        self.installer = FolderInstaller("app", self.service, self.folder)
        self._runner = asyncio.Runner()
        self._runner.run(self.installer.open())
        self.beat()

    def beat(self):
        self._runner.run(self.installer.repair())

    def install(self, *configs, fails=False):
        for each in configs:
            self.service.failing = [each.version] * fails
            self._runner.run(self.installer.install(each, "offer"))
            assert (self.installer.applied is each) != fails, self.installer.reason

    def close(self):
        self.installer.close()
        self._runner.close()


def running(root, options=None):
    return contextlib.closing(Node(root, options))


def saved(root):
    return sorted(files_in(root / ".onceward/saved").values())


def install(root, *configs, failing=(), options=None):
    """What an agent does at its start, and with these versions."""

    async def work():
        await installer.open()
        await installer.repair()
        for each in configs:
            await installer.install(each, "offer")

    folder = AgentFolder(root, "app", options or FileOptions())
    installer = FolderInstaller("app", Service(root, failing), folder)
    try:
        asyncio.run(work())
    finally:
        installer.close()
    return installer
