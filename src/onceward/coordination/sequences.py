"""What the blocking and the async `Sequence` share."""

from onceward.coordination.backends import Name
from onceward.coordination.registry import Client
from onceward.runtime.flow import Flow
from onceward.storage import risks
from onceward.storage.registry import StoreLike


class BaseSequence(Client):
    def __init__(
        self,
        store: "StoreLike | None",
        name: object,
        *,
        allow_loss: bool = False,
        allow_eviction: bool = False,
    ) -> None:
        accepted = risks.accepted(allow_loss=allow_loss, allow_eviction=allow_eviction)
        super().__init__(store, accepted | risks.FORGETTING)
        self._name = Name.of("sequence", name)

    def _next(self) -> Flow[int]:
        yield from self._prepare()
        return (yield from self._backend.next_number(self._name))
