"""What the claims share that begin and commit a transaction themselves."""

from abc import abstractmethod

from onceward.keys.claim import Claim
from onceward.keys.lifecycle import Event
from onceward.keys.records import Command
from onceward.runtime.flow import Flow
from onceward.runtime.scoped import PerProcess
from onceward.storage.base import Store


def keys_in_line(_: Store) -> PerProcess[dict[bytes, str]]:
    """The keys that this process is running or has in the queue, with their tokens."""
    return PerProcess(dict)


class CommittingClaim(Claim):
    __slots__ = ()

    def done(self, result: bytes) -> Flow[None]:
        return self._commit(self._command(Event.SEAL, self.policy.ttl, result=result))

    def amend(self, result: bytes) -> Flow[None]:
        return self._apply_alone(self._command(Event.FINISH, self.policy.ttl, result=result))

    @abstractmethod
    def _apply_alone(self, command: Command) -> Flow[None]:
        """Apply the command in a new transaction."""

    @abstractmethod
    def _commit(self, command: Command) -> Flow[None]:
        """Apply the command and commit, or else raise with nothing left held."""
