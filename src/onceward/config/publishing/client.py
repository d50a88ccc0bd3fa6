"""The client for an operator's requests. It retries each with one key, so none is applied twice."""

import secrets
from typing import Any, Self, TypeVar

import httpx
import msgspec

from onceward.config import bundle, wire
from onceward.config.access import Access, digest_of
from onceward.config.answers import (
    ChangeResult,
    ConfigSummary,
    Diff,
    Forget,
    HistoryEntry,
    NewToken,
    Promote,
    Publish,
    Purge,
    PurgeResult,
    RevokeToken,
    RollBack,
    Status,
    TokenEntry,
)
from onceward.http.client import RetryTransport

T = TypeVar("T")

_VERBS = {Publish: "publish", RollBack: "rollback", Promote: "promote"}
_READ_TIMEOUT = 15
_TIMEOUT = httpx.Timeout(_READ_TIMEOUT, connect=5)
_SLOW_TIMEOUT = httpx.Timeout(70, connect=5)


class AdminClient:
    def __init__(self, access: Access) -> None:
        self._access = access
        transport = httpx.HTTPTransport(verify=access.ssl_context, proxy=access.proxy)
        retrying = RetryTransport(transport, attempts=5, backoff="exponential", budget=None)
        self._http, self._without_retries = (
            httpx.Client(transport=each, headers=access.headers, trust_env=False)
            for each in (retrying, transport)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def change(self, name: str, command: Publish | RollBack | Promote) -> ChangeResult:
        if isinstance(command, Publish):
            self._access.refuse_token_in(command.files)
        return self._request(f"config/{_VERBS[type(command)]}", ChangeResult, command, name=name)

    def forget(self, name: str, command: Forget) -> list[str]:
        return self._request("config/forget", list[str], command, name=name)

    def purge(self, name: str, command: Purge) -> PurgeResult:
        return self._request("config/purge", PurgeResult, command, _SLOW_TIMEOUT, name=name)

    def create_token(self, name: str, read: list[str], publish: list[str]) -> str:
        """Make a token here, so that neither the center nor its stored answer ever holds it."""
        bundle.check_name("a token's name", name)
        for config in (*read, *publish):
            bundle.check_name("a config's name", config)
        token = f"onceward_{secrets.token_hex(24)}"
        self._request("tokens/create", str, NewToken(name, digest_of(token), read, publish))
        return token

    def revoke_token(self, name: str) -> None:
        self._request("tokens/revoke", str, RevokeToken(bundle.check_name("a token's name", name)))

    def tokens(self) -> list[TokenEntry]:
        return self._request("tokens", list[TokenEntry])

    def configs(self) -> list[ConfigSummary]:
        return self._request("configs", list[ConfigSummary], timeout=_SLOW_TIMEOUT)

    def status(self, name: str) -> Status:
        return self._request("config/status", Status, name=name)

    def brief_status(self, name: str, timeout: float) -> Status:
        """Get the status without retries. It omits the nodes that have applied."""
        limit = httpx.Timeout(min(timeout, _READ_TIMEOUT))
        return self._request(
            "config/status",
            Status,
            timeout=limit,
            http=self._without_retries,
            name=name,
            brief=True,
        )

    def history(self, name: str, limit: int) -> list[HistoryEntry]:
        return self._request("config/history", list[HistoryEntry], name=name, limit=limit)

    def diff(self, name: str, old: int | None, new: int | None) -> Diff:
        return self._request(
            "config/diff", Diff, timeout=_SLOW_TIMEOUT, name=name, old=old, new=new
        )

    def _request(
        self,
        path: str,
        kind: type[T],
        command: object = None,
        timeout: httpx.Timeout = _TIMEOUT,
        http: httpx.Client | None = None,
        **query: Any,
    ) -> T:
        if "name" in query:
            bundle.check_name("a config's name", query["name"])
        body = None if command is None else wire.encode(command)
        try:
            response = (http or self._http).request(
                "POST" if body else "GET",
                self._access.at(path),
                params={name: value for name, value in query.items() if value is not None},
                content=body,
                headers={"Content-Type": "application/json"} if body else None,
                timeout=_SLOW_TIMEOUT if body and len(body) > wire.MAX_PUSH_BYTES else timeout,
            )
        except httpx.HTTPError as error:
            raise self._access.unreachable(error) from None
        if response.status_code != 200:
            raise self._access.refusal(response.status_code, response.content)
        try:
            return msgspec.json.decode(response.content, type=kind)
        except wire.MALFORMED:
            raise self._access.unreachable(
                "what answers there is not a center, or an older one"
            ) from None
