"""Whether a finished output is still whole, and still what its inputs and settings would give."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint, joined_hints, subject
from tokenproof.base.report.report import Report
from tokenproof.base.storage.paths import AnyPath, file_stamps
from tokenproof.base.storage.store import is_storage_error
from tokenproof.base.wording import listing
from tokenproof.inputs.corpus import Corpus
from tokenproof.jobs import older
from tokenproof.jobs.folder import OutputFolder
from tokenproof.jobs.manifest import Manifest, OutputEntry
from tokenproof.jobs.recipe import Recipe
from tokenproof.jobs.workers.executor import Executor

_REMAKE = "Copy the file again, or run the command that made it to rebuild it."


def up_to_date_manifest(
    recipe: Recipe,
    corpus: Corpus,
    folder: OutputFolder[Any],
    executor: Executor,
    overwrite: bool,
    report: Report,
) -> Manifest | None:
    """The folder's manifest if there is nothing to do, and None if the job has to run.

    Raises if running would replace anything else, unless `overwrite` allows that.
    """
    try:
        old = folder.manifest()
    except Error as error:
        if not overwrite or is_storage_error(error):
            raise
        return None
    if not overwrite:
        folder.require_no_foreign_files()
    # Comparing a pipe's content consumes it. With --overwrite, keep it for the run instead.
    if old is None or (overwrite and not corpus.is_repeatable):
        return None
    if not (changes := _changed_settings(old, recipe)):
        damage = damaged_outputs(folder.path, old.outputs, executor)
        must_redo = bool(damage) or not recipe.is_satisfied_by(old)
        must_redo |= older.may_differ_today(old) and corpus.is_repeatable
        if must_redo and not corpus.is_repeatable:
            changes = ["it has to be made again, and a stream cannot be compared first"]
        else:
            changes = _changed_inputs(old, corpus)
            if not (changes or must_redo):
                return old
        report.findings += [
            Finding("output-rebuilt", "warning", f"{each.message} It was made again.", each.where)
            for each in damage
        ]
    if changes and not overwrite:
        raise _output_differs(folder, changes)
    return None


def require_same_as_older(folder: OutputFolder[Any], new: Manifest) -> None:
    """Raise if an older release's output differs from the one that was just built."""
    if (old := folder.manifest()) and (changes := older.changed_outputs(old, new)):
        raise _output_differs(folder, changes)


def _output_differs(folder: OutputFolder[Any], changes: list[str]) -> Error:
    return Error(
        "output-differs",
        Hint("The folder holds the output of another job: {}.", joined_hints("; ", changes)),
        Where(str(folder.path)),
        Hint("Pass {--overwrite} to replace it, or choose another folder."),
    )


def same_new_manifest(recipe: Recipe, corpus: Corpus, folder: OutputFolder[Any]) -> Manifest | None:
    """The manifest that another process has written meanwhile, if it is of this very job."""
    new = folder.new_manifest()
    if new is None or not corpus.is_repeatable:
        return None
    return None if _changed_settings(new, recipe) or _changed_inputs(new, corpus) else new


def _changed_settings(old: Manifest, recipe: Recipe) -> list[str]:
    """Each change as a phrase. A setting that a manifest leaves out counts as not set."""
    if old.recipe != recipe.name:
        return [f"it was made by `{old.command}`"]
    settings, artifact = msgspec.to_builtins(recipe.settings), recipe.tokenizer or recipe.model
    changes = [
        _change(name, old.settings.get(name), settings.get(name))
        for name in settings | old.settings
        if old.settings.get(name) != settings.get(name)
    ]
    changes += older.outdated_files(old)
    recorded, kind = old.tokenizer or old.model, "model" if old.model else "tokenizer"
    before, now = (each.name if each else "bytes" for each in (recorded, artifact))
    if (recorded and recorded.sha256) == (artifact and artifact.sha256):
        return changes
    if before == now:
        return [f"the {kind} {now} has changed", *changes]
    return [Hint("{} was {}, is {}", subject(f"--{kind}"), before, now), *changes]


def _changed_inputs(old: Manifest, corpus: Corpus) -> list[str]:
    """Inputs are known by name and content, so moving or touching one is no change."""
    now = [(each.split, each.base_name) for each in corpus.inputs]
    # An earlier release may have read a side file that gave nothing, and that is now passed over.
    idle = {e.name for e in old.inputs if not e.documents and old.is_of_older_release}
    idle -= {name for _, name in now}
    entries = [entry for entry in old.inputs if entry.name not in idle]
    before = [(entry.split, entry.name) for entry in entries]
    if before != now:
        differences = {
            "new inputs:": set(now) - set(before),
            "inputs that are no longer given, or are left out:": set(before) - set(now),
        }
        changes = [
            f"{label} {listing(sorted(name for _, name in names))}"
            for label, names in differences.items()
            if names
        ]
        return changes or ["the inputs are in another order or number"]
    resized = [
        each.name
        for entry, each in zip(entries, corpus.inputs, strict=True)
        if entry.sha256_of == "bytes"
        and old.is_known_by_hash(entry)
        and None not in (entry.bytes, each.size)
        and entry.bytes != each.size
    ]
    changed = resized or [
        each.name
        for entry, each, digest in zip(entries, corpus.inputs, corpus.digests(), strict=True)
        if (entry.sha256, entry.sha256_of) != digest and old.is_known_by_hash(entry)
    ]
    return [f"the content of {listing(changed)} has changed"] if changed else []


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


def _change(setting: str, *values: object) -> str:
    before, now = ("not set" if value is None else repr(value) for value in values)
    flag = subject(f"--{setting.replace('_', '-')}")
    if len(before + now) < 200:
        return Hint("{} was {}, is {}", flag, before, now)
    return Hint("{} has changed", flag)
