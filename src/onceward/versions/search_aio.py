"""The async twins of `onceward.versions.search`. A sync client is served from threads."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from onceward.runtime.flow import arun
from onceward.versions.changes import ANY, Expected
from onceward.versions.documents import DEFAULT_ATTEMPTS, Document


async def create_once(
    client: Any, index: str, id: object, document: Mapping[str, Any], **options: Any
) -> bool:
    """See `onceward.versions.search.create_once`."""
    return await arun(Document(client, index, id, options, awaited=True).create(document))


async def update_document(
    client: Any,
    index: str,
    id: object,
    change: Callable[[dict[str, Any]], Mapping[str, Any] | Awaitable[Mapping[str, Any]]],
    *,
    expect: Expected = ANY,
    attempts: int = DEFAULT_ATTEMPTS,
    check_mapping: bool = True,
    **options: Any,
) -> str:
    """See `onceward.versions.search.update_document`. Here `change` may be async."""
    document = Document(client, index, id, options, awaited=True)
    return await arun(document.update(change, expect, attempts, check_mapping))
