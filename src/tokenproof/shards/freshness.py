"""Whether a finished output is still whole, and still what its inputs and settings would give."""

import os
from collections.abc import Sequence
from typing import Any

from tokenproof.core.files import system_errors
from tokenproof.core.report import Finding, Where
from tokenproof.core.wording import listing
from tokenproof.records.corpus import Corpus
from tokenproof.shards.executor import Executor
from tokenproof.shards.manifest import Artifact, Manifest, OutputEntry
from tokenproof.storage.paths import AnyPath, file_stamps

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
    resized = [
        source.name
        for entry, source in zip(old.inputs, corpus.sources, strict=True)
        if entry.sha256_of == "bytes"
        and None not in (entry.bytes, source.size)
        and entry.bytes != source.size
    ]
    changed = resized or [
        source.name
        for entry, source, digest in zip(old.inputs, corpus.sources, corpus.digests(), strict=True)
        if (entry.sha256, entry.sha256_of) != digest
    ]
    return [f"the content of {listing(changed)} has changed"] if changed else []


def has_same_files(other: Manifest, corpus: Corpus) -> bool:
    """For the manifest of a run that overtook this one. It hashes no more than this run had to."""
    before = [(entry.split, entry.name, entry.bytes) for entry in other.inputs]
    now = [(source.split, os.path.basename(source.name), source.size) for source in corpus.sources]
    if before != now or not corpus.is_repeatable:
        return False
    return all(other.inputs[n].sha256 == digest for n, digest in corpus.file_digests().items())


def damaged_outputs(
    folder: AnyPath, entries: Sequence[OutputEntry], executor: Executor
) -> list[Finding]:
    paths = [folder / entry.name for entry in entries]
    with system_errors(folder):
        sizes = [stamp[0] if stamp else None for stamp in file_stamps(paths)]
    whole = [p for p, entry, size in zip(paths, entries, sizes, strict=True) if size == entry.bytes]
    executor.require_visible([path.absolute() for path in whole])
    digests = iter(executor.hash_files([path.absolute() for path in whole]))
    findings = []
    for path, entry, size in zip(paths, entries, sizes, strict=True):
        where = Where(str(path))
        if size is None:
            message = "The manifest lists this file, but it is missing."
            findings.append(Finding("file-missing", "fault", message, where, hint=_REMAKE))
        elif size != entry.bytes:
            message = f"The file is {'cut' if size < entry.bytes else 'too long'}."
            findings.append(
                Finding("size-mismatch", "fault", message, where, entry.bytes, size, _REMAKE)
            )
        elif (digest := next(digests)) != entry.sha256:
            message = "The file's SHA-256 is not the one in the manifest."
            findings.append(
                Finding("hash-mismatch", "fault", message, where, entry.sha256, digest, _REMAKE)
            )
    return findings


def _shown(value: object) -> str:
    return "not set" if value is None else repr(value)
