"""An operator's requests. Each is retried with one key, so a lost reply doubles nothing."""

from typing import Any, Self, TypeVar

import httpx
import msgspec

from onceward.config import bundle, wire
from onceward.config.access import Access
from onceward.config.answers import (
    Diff,
    Entry,
    Forget,
    Outcome,
    Promote,
    Publish,
    RollBack,
    Status,
    Summary,
)
from onceward.http.client import RetryTransport

T = TypeVar("T")

_VERBS = {Publish: "publish", RollBack: "rollback", Promote: "promote"}
_MAX_SILENCE = 15
_QUESTION = httpx.Timeout(_MAX_SILENCE, connect=5)
_SLOW_QUESTION = httpx.Timeout(70, connect=5)


class Client:
    def __init__(self, access: Access) -> None:
        self._access = access
        transport = httpx.HTTPTransport(verify=access.trust, proxy=access.proxy)
        retrying = RetryTransport(transport, attempts=5, backoff="exponential", budget=None)
        self._http, self._one_try = (
            httpx.Client(transport=its, headers=access.headers, trust_env=False)
            for its in (retrying, transport)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def change(self, name: str, order: Publish | RollBack | Promote) -> Outcome:
        if isinstance(order, Publish):
            self._access.refuse_token_in(order.files)
        return self._ask(f"config/{_VERBS[type(order)]}", Outcome, order, name=name)

    def forget(self, name: str, order: Forget) -> list[str]:
        return self._ask("config/forget", list[str], order, name=name)

    def configs(self) -> list[Summary]:
        return self._ask("configs", list[Summary], timeout=_SLOW_QUESTION)

    def status(self, name: str) -> Status:
        return self._ask("config/status", Status, name=name)

    def brief_status(self, name: str, timeout: float) -> Status:
        """In one try. It may leave out nodes that have applied the newest version."""
        limit = httpx.Timeout(min(timeout, _MAX_SILENCE))
        return self._ask(
            "config/status", Status, timeout=limit, http=self._one_try, name=name, brief=True
        )

    def history(self, name: str, limit: int) -> list[Entry]:
        return self._ask("config/history", list[Entry], name=name, limit=limit)

    def diff(self, name: str, old: int | None, new: int | None) -> Diff:
        return self._ask("config/diff", Diff, timeout=_SLOW_QUESTION, name=name, old=old, new=new)

    def _ask(
        self,
        path: str,
        kind: type[T],
        order: object = None,
        timeout: httpx.Timeout = _QUESTION,
        http: httpx.Client | None = None,
        **query: Any,
    ) -> T:
        if "name" in query:
            bundle.check_name("a config's name", query["name"])
        body = None if order is None else wire.encode(order)
        try:
            response = (http or self._http).request(
                "POST" if body else "GET",
                self._access.at(path),
                params={name: value for name, value in query.items() if value is not None},
                content=body,
                headers={"Content-Type": "application/json"} if body else None,
                timeout=_SLOW_QUESTION if body and len(body) > wire.MAX_PUSH else timeout,
            )
        except httpx.HTTPError as error:
            raise self._access.unreachable(error) from None
        if response.status_code != 200:
            raise self._access.refusal(response.status_code, response.content)
        try:
            return msgspec.json.decode(response.content, type=kind)
        except wire.MALFORMED:
            raise self._access.unreachable("what answers there is not a center") from None
