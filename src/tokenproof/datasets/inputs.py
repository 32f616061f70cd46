"""Where the inputs that a manifest names are now."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokenproof.core.report import Error
from tokenproof.jobs.manifest import InputEntry
from tokenproof.storage.paths import (
    FIRST_CONTACT_SECONDS,
    AnyPath,
    is_url,
    overlapped,
    recorded_places,
)
from tokenproof.storage.remote import RemotePath


def locate(entries: Sequence[InputEntry], folder: AnyPath) -> list[AnyPath | None]:
    refusing: set[str] = set()

    def find(entry: InputEntry) -> AnyPath | None:
        if entry.path is None or not is_url(entry.path):
            return _on_disk(entry, folder)
        # A store that refuses or is down is not asked again for each of its files.
        store = "/".join(entry.path.split("/")[:3])
        try:
            status = store not in refusing and RemotePath(entry.path).status(FIRST_CONTACT_SECONDS)
        except FileNotFoundError:
            return None
        except Error:
            refusing.add(store)
            return None
        return RemotePath(entry.path, status) if status else None

    urls = (RemotePath(entry.path) for entry in entries if entry.path and is_url(entry.path))
    return list(overlapped(find, entries, urls))


def _on_disk(entry: InputEntry, folder: AnyPath) -> Path | None:
    """Look relative to the folder first, since both may have moved, and then at the old path."""
    places = recorded_places(folder, entry.path, entry.relative_path) if entry.path else []
    found = [Path(place) for place in places if os.path.isfile(place)]
    # From another working folder, a relative path may lead to a stranger of the same name.
    if len(places) > 1 and not os.path.isabs(entry.path or ""):
        found = [p for p in found if str(p) == places[0] or p.stat().st_size == entry.bytes]
    same_size = (path for path in found if path.stat().st_size == entry.bytes)
    return next(same_size, found[0] if found else None)
