"""Whether a finished output is still whole, and still what its inputs and settings would give."""

import os
from pathlib import Path
from typing import Any

from tokenproof.core.files import sha256_file
from tokenproof.core.report import Finding, Where
from tokenproof.core.wording import listing
from tokenproof.records.corpus import Corpus
from tokenproof.shards.manifest import Artifact, Manifest

_REMAKE = "Copy the file again, or run the same prepare command to rebuild it."


def changed_settings(
    old: Manifest, settings: dict[str, Any], artifact: Artifact | None
) -> list[str]:
    """Each change as a phrase. A setting that an older release did not record counts as unset."""
    changes = [
        f"--{name.replace('_', '-')} was {_shown(old.settings.get(name))}, is {_shown(value)}"
        for name, value in settings.items()
        if old.settings.get(name) != value
    ]
    recorded, kind = old.tokenizer or old.model, "model" if old.model else "tokenizer"
    before, now = (each.name if each else "bytes" for each in (recorded, artifact))
    if (recorded and recorded.sha256) != (artifact and artifact.sha256):
        same_name = f"the {kind} {now} has changed"
        return [same_name if before == now else f"--{kind} was {before}, is {now}", *changes]
    return changes


def changed_inputs(old: Manifest, corpus: Corpus) -> list[str]:
    """Inputs are known by name and content, so moving or touching one is no change."""
    before = [(entry.split, entry.name) for entry in old.inputs]
    now = [(source.split, os.path.basename(source.name)) for source in corpus.sources]
    if before != now:
        added, removed = set(now) - set(before), set(before) - set(now)
        return [
            f"{verb} {listing(sorted(name for _, name in names))}"
            for verb, names in (("new inputs:", added), ("inputs no longer given:", removed))
            if names
        ] or ["the inputs are in another order or number"]
    changed = [
        source.name
        for entry, source, digest in zip(old.inputs, corpus.sources, corpus.digests(), strict=True)
        if (entry.sha256, entry.sha256_of) != digest
    ]
    return [f"the content of {listing(changed)} has changed"] if changed else []


def damaged_outputs(folder: Path, record: Manifest) -> list[Finding]:
    findings = []
    for entry in record.outputs:
        path = folder / entry.name
        where = Where(str(path))
        if not path.is_file():
            message = "The manifest lists this file, but it is missing."
            findings.append(Finding("file-missing", "fault", message, where, hint=_REMAKE))
        elif (size := path.stat().st_size) != entry.bytes:
            message = f"The file is {'cut' if size < entry.bytes else 'too long'}."
            findings.append(
                Finding("size-mismatch", "fault", message, where, entry.bytes, size, _REMAKE)
            )
        elif (digest := sha256_file(path)) != entry.sha256:
            message = "The file's SHA-256 is not the one in the manifest."
            findings.append(
                Finding("hash-mismatch", "fault", message, where, entry.sha256, digest, _REMAKE)
            )
    return findings


def _shown(value: object) -> str:
    return "not set" if value is None else repr(value)
