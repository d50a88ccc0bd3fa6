"""The contents of a config's files in the database.

Each distinct content is stored once for a config, under its SHA-256. A version's manifest is stored
in the same way, and its hash is the version's hash.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from sqlalchemy import Connection, Executable, Row, bindparam, select

from onceward.config import bundle
from onceward.config.bundle import Files
from onceward.config.center.tables import BLOBS
from onceward.errors import StoreUnavailable
from onceward.storage.sql import dialects

Manifest: TypeAlias = Mapping[str, str]
"""The SHA-256 of the content at each path."""

# This is well under the smallest default packet limit of any MySQL.
_PART_BYTES = 512 << 10
# An allowance for the rest of a part's row, with a config's longest name.
_ROW_BYTES = 1000
_IS_WANTED = (BLOBS.c.config == bindparam("name")) & BLOBS.c.hash.in_(bindparam("hashes"))
_HASHES, _PARTS = select(BLOBS.c.hash).where(_IS_WANTED), select(BLOBS).where(_IS_WANTED)


class Missing(StoreUnavailable):
    """A content is not in the store, as after a purge, or is damaged."""


def save_files(db: Connection, config: str, files: Files, manifest: bytes) -> None:
    """Store the contents that the config does not have yet. The caller must hold its lock."""
    blobs = {hash_: files[path] for path, hash_ in bundle.read_manifest(manifest).items()}
    blobs[bundle.sha256(manifest)] = manifest
    kept = {row.hash for row in _rows(db, config, blobs, _HASHES)}
    parts: list[dict[str, Any]] = [
        {"config": config, "hash": hash_, "part": part, "data": packed[start : start + _PART_BYTES]}
        for hash_ in blobs.keys() - kept
        for packed in [zlib.compress(blobs[hash_], 1)]
        for part, start in enumerate(range(0, len(packed), _PART_BYTES))
    ]
    if dialects.family(db.dialect) == "mysql":  # the other drivers send many rows at once
        dialects.insert_all(db, BLOBS, parts, [_ROW_BYTES + len(each["data"]) for each in parts])
    elif parts:
        db.execute(BLOBS.insert(), parts)


def load_manifests(db: Connection, config: str, *hashes: str) -> list[Manifest]:
    """Return the manifests of the versions with these hashes. An empty hash has no files."""
    found = load(db, config, set(hashes) - {""})
    return [bundle.read_manifest(found.get(hash_, b"")) for hash_ in hashes]


def load_files(db: Connection, config: str, manifest: Manifest) -> Files:
    blobs = load(db, config, set(manifest.values()))
    return {path: blobs[hash_] for path, hash_ in manifest.items()}


def load(db: Connection, config: str, hashes: Collection[str]) -> dict[str, bytes]:
    parts: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
    for row in _rows(db, config, hashes, _PARTS):
        parts[row.hash][row.part] = row.data
    try:
        return {
            hash_: zlib.decompress(b"".join(d for _, d in sorted(parts.pop(hash_, {}).items())))
            for hash_ in hashes
        }
    except zlib.error:
        raise Missing(f"the stored files of {config} are missing or damaged") from None


def delete(db: Connection, config: str, hashes: Collection[str]) -> None:
    for some in dialects.in_lists(list(hashes)):
        db.execute(BLOBS.delete().where(_IS_WANTED), {"name": config, "hashes": some})


def _rows(
    db: Connection, config: str, hashes: Collection[str], query: Executable
) -> Iterator[Row[Any]]:
    for some in dialects.in_lists(list(hashes)):
        yield from db.execute(query, {"name": config, "hashes": some})
