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
        self._settled: object = ""
        self.from_c = _from_c.setdefault((os.getpid(), name), _ForksFromC())
        _watching.add(self)
        self.from_c.join(self)

    def settle(self, state: object) -> None:
        """Count the children that C code forks from now on as having this state."""
        self.from_c.look()
        self._settled = state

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
        self.from_c.leave(self)
        with self._lock:
            while self._children:
                close(self._children.pop().pipe)

    def add(self, is_helper: bool) -> int:
        """Note a child that is about to be forked, and return its end of the pipe."""
        ours, theirs = _pipe()
        with self._lock:
            self._forget_ended()
            self._children.append(_Child(ours, self._state(), is_helper))
        self.from_c.pause()
        return theirs

    def add_from_c(self, pipe: int) -> None:
        keep_from_children(ours := os.dup(pipe))
        with self._lock:
            self._children.append(_Child(ours, self._settled, is_helper=False))

    def _forget_ended(self) -> None:
        for child in [child for child in self._children if not _is_held(child.pipe)]:
            self._children.remove(child)
            close(child.pipe)


class _ForksFromC:
    """Finds the forks that Python is not told of, such as uWSGI's, for the agents of one config.

    It keeps a pipe open. If the write end is still held after this process has closed it, a child
    has inherited it.
    """

    def __init__(self) -> None:
        self._agents: weakref.WeakSet[Children] = weakref.WeakSet()
        self._pipe: tuple[int, int, tuple[int, int]] | None = None
        """The read end, the write end, and the write end's identity."""
        self._pauses = 0
        self._lock = threading.RLock()

    def join(self, children: Children) -> None:
        with self._lock:
            self.look()
            self._agents.add(children)
            self._open()

    def leave(self, children: Children) -> None:
        with self._lock:
            self._agents.discard(children)
            if not self._agents:
                self._close()

    def look(self) -> None:
        """Tell each agent of the children that were forked since the last look."""
        if _may_have_children():
            with self._lock:
                self._close()
                self._open()

    def pause(self) -> None:
        """Close the pipe while Python forks, as that child has a pipe of its own."""
        with self._lock:
            self._pauses += 1
            self._close()

    def resume(self) -> None:
        with self._lock:
            self._pauses -= 1
            self._open()

    def release(self) -> None:
        """Drop the write end in a child. It takes no lock, as a lost thread may hold that."""
        if self._pipe:
            _drop(*self._pipe[1:])

    def _open(self) -> None:
        if self._agents and not (self._pipe or self._pauses):
            ours, theirs = _pipe()
            self._pipe = ours, theirs, _identity(theirs)

    def _close(self) -> None:
        if self._pipe:
            (ours, theirs, _), self._pipe = self._pipe, None
            os.close(theirs)
            for children in list(self._agents) if _is_held(ours) else ():
                children.add_from_c(ours)
            close(ours)


def _pipe() -> tuple[int, int]:
    """Return the parent's end and the child's."""
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)
    keep_from_children(ours)
    return ours, theirs


def _is_held(pipe: int) -> bool:
    """Return whether any process still has this pipe's write end."""
    try:
        return bool(os.read(pipe, 1))
    except BlockingIOError:
        return True


def _may_have_children() -> bool:
    """Return False if this process has none. Asking costs less than a new pipe."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError) as error:  # macOS has waitid from Python 3.13 on
        return isinstance(error, AttributeError)
    return True


_watching: "weakref.WeakSet[Children]" = weakref.WeakSet()
# For each thread that is forking, the child's ends of the pipes, with who holds the other ends.
_forking: dict[int, list[tuple[Children, int]]] = {}
_inherited: list[tuple[str, int, tuple[int, int]]] = []
# By process and config. A child has its ancestors' entries too.
_from_c: dict[tuple[int, str], _ForksFromC] = {}


def release(name: str) -> None:
    """Tell the parent that this process does not use what it inherited of this config."""
    for its_name, descriptor, identity in _inherited:
        if its_name == name:
            _drop(descriptor, identity)
    for (pid, its_name), from_c in list(_from_c.items()):
        if its_name == name and pid != os.getpid():
            from_c.release()


def has_exited(pid: int) -> bool:
    """Return whether a process that this one was forked from has exited."""
    try:
        if os.getppid() != pid:
            os.kill(pid, 0)
    except OSError as error:  # a worker that has dropped its privileges may not signal its master
        return isinstance(error, ProcessLookupError)
    return False


def _before_fork() -> None:
    if _watching:
        caller = sys._getframe().f_back
        module = caller.f_globals.get("__name__", "") if caller else ""
        is_helper = module.startswith("multiprocessing.")
        ends = _forking[threading.get_ident()] = []
        ends.extend((children, children.add(is_helper)) for children in list(_watching))


def _in_parent() -> None:
    for children, descriptor in _forking.pop(threading.get_ident(), ()):
        os.close(descriptor)
        children.from_c.resume()


def _in_child() -> None:
    for descriptor, identity in _private.items():
        _drop(descriptor, identity)
    for children, descriptor in _forking.pop(threading.get_ident(), ()):
        _inherited.append((children.name, descriptor, _identity(descriptor)))
    for each in (_private, _watching, _forking):
        each.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
