"""`check_tokenizer`: one tokenizer or many, with waivers, as one report."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import msgspec

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import StrPath
from tokenproof.base.findings import SEVERITIES, Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.wording import cause_of
from tokenproof.check.tokenizer.catalog import Waiver, matches, read_catalog, read_waivers
from tokenproof.check.tokenizer.examine import Examination
from tokenproof.check.tokenizer.report import NOT_LOADED, CatalogueFigures, Examined, LoneFigures
from tokenproof.inputs.input import Inputs
from tokenproof.inputs.keywords import SampleKeywords, read_settings
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.sample import read_documents
from tokenproof.jobs.workers.pool import Pool, worker_count
from tokenproof.tokenizer import json_tokenizer as reference
from tokenproof.tokenizer.opening import name_of, open_tokenizer

_DOCUMENTS_READ = 5_000
_IGNORE = Hint("Or leave it out with {--ignore}.")


@hints_name_keywords
def check_tokenizer(
    name_or_object: Any = (),
    against: Any = None,
    *,
    text: Inputs | None = None,
    catalog: StrPath | None = None,
    ignore: str | Iterable[str] = (),
    waivers: StrPath | None = None,
    trust_remote_code: bool = False,
    verbose: bool = False,
    workers: int | None = None,
    **keywords: Unpack[SampleKeywords],
) -> Report:
    """Check a tokenizer, a list of them, or those in a `catalog`.

    Each, and `against`, is a hub name, a folder, a tokenizer.json, a SentencePiece model, a
    tekken.json, a GGUF file, "tiktoken:NAME", or a loaded tokenizer. The keywords are the flags of
    `tokenproof check tokenizer`. A lone tokenizer that cannot be loaded raises `tokenproof.Error`;
    among several, that is a fault.
    """
    workers = worker_count(workers)
    given = list(name_or_object) if isinstance(name_or_object, list | tuple) else [name_or_object]
    is_lone = len(given) == 1 and catalog is None
    given += read_catalog(catalog) if catalog is not None else []
    chosen, ignored = _choose(given, [ignore] if isinstance(ignore, str) else list(ignore))
    accepted = read_waivers(waivers) if waivers is not None else []
    options = ReadOptions(**read_settings(keywords))
    texts, findings = read_documents(text, options, _DOCUMENTS_READ)
    examine = Examination(against, texts, trust_remote_code, verbose)
    if is_lone:
        reports = [examine(chosen[0])]
    else:
        if against is not None:
            # If the reference cannot be loaded, that is an error of the whole run, not of one
            # model.
            open_tokenizer(against, trust_remote_code)
        can_be_sent = all(isinstance(each, str | os.PathLike | None) for each in [*chosen, against])
        with Pool(_GoOn(examine), min(workers, len(chosen)) if can_be_sent else 1) as pool:
            reports = list(pool.map(chosen))
    used: set[Waiver] = set()
    rows = [_row(report, accepted, used) for report in reports]
    findings = [finding for report in reports for finding in report.findings] + findings
    findings += _unused([waiver for waiver in accepted if waiver not in used], rows, waivers)
    shared: dict[str, Any] = {
        "reference": reference.NAME,
        "documents": len(texts),
        "ignored": ignored,
    }
    if is_lone:
        return Report(
            findings, LoneFigures(**msgspec.structs.asdict(rows[0]), **shared, models=rows)
        )
    return Report(findings, CatalogueFigures(**shared, models=rows))


def _choose(given: list[Any], patterns: list[str]) -> tuple[list[Any], list[str]]:
    distinct: dict[object, Any] = {}
    for each in given:
        distinct.setdefault(_identity(each), each)
    names = {key: name_of(each) for key, each in distinct.items()}
    ignored = {key for key, name in names.items() if any(matches(name, p) for p in patterns)}
    if not (chosen := [each for key, each in distinct.items() if key not in ignored]):
        cause = Hint("{--ignore} matches every name.") if ignored else "No tokenizer is named."
        raise bad_argument(
            cause, Hint("Give a name, or a {--catalog} with one that is not ignored.")
        )
    return chosen, [name for key, name in names.items() if key in ignored]


def _identity(given: object) -> object:
    if not isinstance(given, str | os.PathLike):
        return id(given)
    return os.path.realpath(given) if os.path.exists(given) else name_of(given).casefold()


@dataclass(frozen=True)
class _GoOn:
    examine: Examination

    def __call__(self, given: object) -> Report:
        name, hint = name_of(given), "Mend it."
        try:
            return self.examine(given)
        except Error as error:
            cause, hint = error.finding.message, error.finding.hint or hint
        except Exception as error:  # One model's own code must not end the whole run.
            cause = f"Its code raised {type(error).__name__}: {cause_of(error)}."
        finding = Finding("not-loaded", "fault", cause, Where(name), hint=hint + " " + _IGNORE)
        return Report([finding], Examined(name=name))


def _row(report: Report, waivers: list[Waiver], used: set[Waiver]) -> Examined:
    """Turn the report's waived findings into notes, and sum it up."""
    figures, waived = report.figures, []
    assert isinstance(figures, Examined)
    for number, finding in enumerate(report.findings):
        if finding.severity == "note" or finding.code == "not-loaded":
            continue
        fitting = [waiver for waiver in waivers if waiver.covers(figures.name, finding)]
        if fitting:
            used.update(fitting)
            waived.append(finding.code)
            report.findings[number] = msgspec.structs.replace(
                finding, severity="note", message=f"{finding.message} Waived: {fitting[0].reason}"
            )
    figures.faults, figures.warnings, figures.notes = (
        list(dict.fromkeys(each.code for each in report.findings if each.severity == severity))
        for severity in SEVERITIES
    )
    figures.waived = list(dict.fromkeys(waived))
    if "not-loaded" not in figures.faults:
        figures.verdict = "passed" if report.ok else "failed"
    return figures


def _unused(waivers: list[Waiver], rows: list[Examined], path: StrPath | None) -> list[Finding]:
    checked = [row.name for row in rows if row.verdict != NOT_LOADED]
    return [
        Finding(
            "waiver-unused",
            "warning",
            f"The waiver of {waiver.code} for {waiver.model} matches no finding.",
            Where(os.fspath(path or "")),
            hint="Remove it, so that it cannot hide a later fault.",
        )
        for waiver in waivers
        if any(matches(name, waiver.model) for name in checked)
    ]
