"""What a fork does to an agent: the child drops its descriptors, and the parent notes it."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

# The descriptors that a child must not keep, each with the device and inode that it had. Its number
# may have been closed and used again since.
_private: dict[int, tuple[int, int]] = {}


def keep_from_children(descriptor: int) -> None:
    """Have forked children drop this descriptor, so that it ends when this process closes it."""
    with contextlib.suppress(OSError):  # a socket that has been closed already
        _private[descriptor] = _identity(descriptor)


def close(descriptor: int) -> None:
    _private.pop(descriptor, None)
    os.close(descriptor)


def _identity(descriptor: int) -> tuple[int, int]:
    found = os.fstat(descriptor)
    return found.st_dev, found.st_ino


def _drop(descriptor: int, identity: tuple[int, int]) -> None:
    """Point the descriptor at /dev/null. Its number stays taken, as an object may own it."""
    with contextlib.suppress(OSError):
        if _identity(descriptor) == identity:
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, descriptor, inheritable=False)
            os.close(nothing)


@dataclass(frozen=True)
class _Child:
    pipe: int
    """The child holds this pipe's other end until it exits or runs another program."""
    state: object
    is_helper: bool


class Children:
    """The forked processes that have a copy of what an agent's `on_change` has stored.

    That copy is never updated, and the child may use it without ever asking the agent.
    """

    def __init__(self, name: str, state: Callable[[], object]) -> None:
        """`state` returns what identifies the version that `on_change` was last given."""
        self.name, self._state = name, state
        self._children: list[_Child] = []
        self._lock = threading.RLock()
        _watching.add(self)

    def outdated(self, state: object) -> tuple[int, int]:
        """Count the children with another state: a server's workers, and multiprocessing's."""
        if not self._children:
            return 0, 0
        with self._lock:
            self._forget_ended()
            helpers = [child.is_helper for child in self._children if child.state != state]
        return helpers.count(False), helpers.count(True)

    def close(self) -> None:
        _watching.discard(self)
        with self._lock:
            while self._children:
                close(self._children.pop().pipe)

    def add(self, is_helper: bool) -> int:
        """Note a child that is about to be forked, and return its end of the pipe."""
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        keep_from_children(ours)
        with self._lock:
            self._forget_ended()
            self._children.append(_Child(ours, self._state(), is_helper))
        return theirs

    def _forget_ended(self) -> None:
        for child in list(self._children):
            with contextlib.suppress(BlockingIOError):
                if not os.read(child.pipe, 1):
                    self._children.remove(child)
                    close(child.pipe)


_watching: "weakref.WeakSet[Children]" = weakref.WeakSet()
# For each thread that is forking, the child's ends of the pipes, with their configs' names.
_forking: dict[int, list[tuple[str, int]]] = {}
_inherited: list[tuple[str, int, tuple[int, int]]] = []


def release(name: str) -> None:
    """Tell the parent that this process does not use what it inherited of this config."""
    for its_name, descriptor, identity in _inherited:
        if its_name == name:
            _drop(descriptor, identity)


def _before_fork() -> None:
    if _watching:
        caller = sys._getframe().f_back
        module = caller.f_globals.get("__name__", "") if caller else ""
        is_helper = module.startswith("multiprocessing.")
        ends = _forking[threading.get_ident()] = []
        ends.extend((children.name, children.add(is_helper)) for children in list(_watching))


def _in_parent() -> None:
    for _, descriptor in _forking.pop(threading.get_ident(), ()):
        os.close(descriptor)


def _in_child() -> None:
    for descriptor, identity in _private.items():
        _drop(descriptor, identity)
    for name, descriptor in _forking.pop(threading.get_ident(), ()):
        _inherited.append((name, descriptor, _identity(descriptor)))
    for each in (_private, _watching, _forking):
        each.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
