"""Finding the inputs and the tokenizer that a manifest names, and noticing that they changed."""

from collections.abc import Iterable, Sequence

import msgspec

from tokenproof.core.files import StrPath
from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.core.source import Source
from tokenproof.core.wording import count
from tokenproof.datasets.documents import Documents
from tokenproof.datasets.inputs import locate
from tokenproof.datasets.prepared import PreparedFolder
from tokenproof.jobs.manifest import InputEntry
from tokenproof.records.input import Input, file_input
from tokenproof.storage.paths import AnyPath
from tokenproof.workers.executor import Executor

# Prepare finds a folder up to date if its hashes match, and would leave the wrong data in it.
REBUILD = "Delete manifest.json, then run the prepare command again with --overwrite"


def found_inputs(entries: list[InputEntry], folder: AnyPath, report: Report) -> list[Input]:
    """All of them or none: a document's place depends on every input before it."""
    paths = locate(entries, folder)
    gone = [entry for entry, path in zip(entries, paths, strict=True) if path is None]
    if not gone:
        return [file_input(p, entry.split) for entry, p in zip(entries, paths, strict=True) if p]
    report.findings.append(inputs_missing(gone, "no document was recomputed"))
    return []


def changed_files(found: Sequence[tuple[InputEntry, AnyPath]], executor: Executor) -> list[Finding]:
    paths = [path for _, path in found]
    executor.require_visible(paths)
    pairs = zip(found, executor.hash_files(paths), strict=True)
    return inputs_changed((entry, str(path), digest) for (entry, path), digest in pairs)


def inputs_missing(gone: list[InputEntry], consequence: str) -> Finding:
    cause = "is gone or out of reach" if gone[0].path else "was a stream"
    others = f" (as with {count(len(gone) - 1, 'other')})" if len(gone) > 1 else ""
    message = f"This input {cause}{others}, so {consequence}."
    return Finding("inputs-missing", "warning", message, Where(gone[0].path or gone[0].name))


def inputs_changed(found: Iterable[tuple[InputEntry, str, str]]) -> list[Finding]:
    """Takes each input's entry, and its name and SHA-256 now."""
    message = "This input has changed since the data was prepared."
    hint = "Prepare the data again with --overwrite, or restore the input."
    return [
        Finding("input-changed", "fault", message, Where(name), entry.sha256, sha256, hint)
        for entry, name, sha256 in found
        if entry.sha256 != sha256
    ]


def artifact_unusable(error: Error, was_named: bool, kind: str = "tokenizer") -> Finding:
    """Another tokenizer or model is a fault; a missing one is a warning, unless just named."""
    is_wrong = error.finding.code == f"{kind}-differs"
    if was_named and not is_wrong:
        raise error
    return msgspec.structs.replace(
        error.finding,
        severity="fault" if is_wrong else "warning",
        message=f"{error.finding.message} Nothing was recomputed.",
        hint=f"Pass --{kind} with a copy of the one that made the data.",
    )


def check_named_tokenizer(folder: PreparedFolder, named: StrPath | None, report: Report) -> None:
    """For when nothing will be encoded. A tokenizer that was named must still be the right one."""
    if named is not None:
        try:
            folder.tokenizer(named)
        except Error as error:
            report.findings.append(artifact_unusable(error, was_named=True))


def source_of(documents: Documents, number: int | None, report: Report) -> Source:
    """The input is read only for a document that was asked for. A changed one is a warning."""
    try:
        return documents.sources([number or 0], read_inputs=number is not None)[0]
    except Error as error:
        if error.finding.code != "input-changed":
            raise
        report.findings.append(msgspec.structs.replace(error.finding, severity="warning"))
        return documents.sources([number or 0], read_inputs=False)[0]
