"""Create-once and read-change-write on Elasticsearch and OpenSearch, with the user's client."""

from collections.abc import Callable, Mapping
from typing import Any

from onceward.runtime.flow import run
from onceward.versions.changes import ANY, Expected
from onceward.versions.documents import DEFAULT_ATTEMPTS, Document, version_of

__all__ = ["create_once", "update_document", "version_of"]


def create_once(
    client: Any, index: str, id: object, document: Mapping[str, Any], **options: Any
) -> bool:
    """True if created, False if the id is taken. `options`, such as `routing`, go to the client."""
    return run(Document(client, index, id, options, awaited=False).create(document))


def update_document(
    client: Any,
    index: str,
    id: object,
    change: Callable[[dict[str, Any]], Mapping[str, Any]],
    *,
    expect: Expected = ANY,
    attempts: int = DEFAULT_ATTEMPTS,
    check_mapping: bool = True,
    **options: Any,
) -> str:
    """Set the fields that `change` returns, unless another writer came between: then try again.

    Returns the new version. With `expect`, a document at any other is a `VersionConflict`.
    `check_mapping=False` skips the check for fields that the index keeps out of `_source`.
    """
    document = Document(client, index, id, options, awaited=False)
    return run(document.update(change, expect, attempts, check_mapping))
