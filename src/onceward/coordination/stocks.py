"""What the blocking and the async `Stock` share."""

from onceward.coordination.backends import Name
from onceward.coordination.entries import Event, Reservation, StockCommand, check_entry
from onceward.coordination.registry import Client
from onceward.errors import InvalidValue
from onceward.keys.identity import key_bytes, text_or_bytes
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow
from onceward.storage import risks
from onceward.storage.registry import StoreLike

# Lua's numbers are exact up to 9e15, which leaves room for many additions.
MAX_QUANTITY = 10**12


class BaseStock(Client):
    def __init__(
        self,
        store: "StoreLike | None",
        name: object,
        *,
        lapse: Duration | None = None,
        allow_loss: bool = False,
        allow_eviction: bool = False,
    ) -> None:
        """After `lapse`, a reservation that is neither confirmed nor cancelled is on sale again."""
        accepted = risks.accepted(allow_loss=allow_loss, allow_eviction=allow_eviction)
        super().__init__(store, accepted)
        self._name = Name.of("stock", name)
        self._lapse = 0.0 if lapse is None else seconds("lapse", lapse)

    def _add(self, quantity: int, key: object) -> Flow[bool]:
        return self._apply(StockCommand(Event.ADD, b"a" + key_bytes(key), _checked(quantity)))

    def _reserve(self, quantity: int, key: object, lapse: Duration | None) -> Flow[bool]:
        span = self._lapse if lapse is None else seconds("lapse", lapse)
        raw = b"r" + key_bytes(key)
        return self._apply(StockCommand(Event.RESERVE, raw, _checked(quantity), span))

    def _settle(self, event: Event, key: object) -> Flow[bool]:
        return self._apply(StockCommand(event, b"r" + key_bytes(key)))

    def _apply(self, command: StockCommand) -> Flow[bool]:
        write = self._backend.stock(self._name, command)
        entry = yield from self._store.checked_write(self._accepted, write)
        return check_entry(command, entry, self._name.text)

    def _available(self) -> Flow[int]:
        yield from self._prepare()
        return (yield from self._backend.available(self._name))

    def _reservations(self) -> Flow[list[Reservation]]:
        yield from self._available()  # this lapses the reservations that are due
        found = yield from self._backend.reservations(self._name)
        return [
            Reservation(text_or_bytes(k), e.quantity, str(e.state))
            for k, e in sorted(found.items())
        ]

    def _delete(self) -> Flow[None]:
        yield from self._prepare()
        yield from self._backend.delete_stock(self._name)


def _checked(quantity: int) -> int:
    if isinstance(quantity, bool) or not isinstance(quantity, int):
        raise InvalidValue(f"a quantity must be an int, not {type(quantity).__name__}")
    if not 0 < quantity <= MAX_QUANTITY:
        raise InvalidValue(f"a quantity must be from 1 to {MAX_QUANTITY:,}")
    return int(quantity)
