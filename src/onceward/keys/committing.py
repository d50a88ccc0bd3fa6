"""What the claims share that begin and commit a transaction themselves."""

from abc import abstractmethod

from onceward.flow import Flow
from onceward.keys.claim import Claim
from onceward.keys.lifecycle import Event
from onceward.keys.records import Command
from onceward.storage.base import Store
from onceward.storage.scoped import PerProcess


def keys_in_line(_: Store) -> PerProcess[dict[bytes, str]]:
    """The keys that this process is running or has in the queue, with their tokens."""
    return PerProcess(dict)


class CommittingClaim(Claim):
    __slots__ = ()

    def done(self, result: bytes) -> Flow[None]:
        return self._commit(self._command(Event.SEAL, self.policy.ttl, result=result))

    def not_done(self) -> Flow[None]:
        """Commit what the handler committed, without the key."""
        if self.predecessor:
            cause = self.predecessor.cause
            return self._commit(self._command(Event.FAIL, self.policy.unknown_kept, error=cause))
        return self._commit(self._command(Event.RELEASE))

    @abstractmethod
    def _commit(self, command: Command) -> Flow[None]:
        """Apply the command and commit, or else raise with nothing left held."""
