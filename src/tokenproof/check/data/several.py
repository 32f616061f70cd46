"""Checks of several datasets, or of a plan, which stands for its datasets."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import permutations
from typing import Any

import msgspec

from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.report.report import Figures, Report
from tokenproof.base.report.summary import Summary, Table, verdict
from tokenproof.base.wording import count
from tokenproof.dataset.dataset import Dataset, require_compatible
from tokenproof.dataset.leaks import leak_into_train
from tokenproof.loader.opening import plan_of, unlisted
from tokenproof.loader.plan import is_number, is_plan, read_plan


def several_paths(given: Any) -> list[StrPath] | None:
    """The datasets of a plan, a mixture or a list of paths. None for anything else."""
    if is_plan(given := unlisted(given)):
        return [path for group in read_plan(given).datasets for path in group]
    if isinstance(given, Mapping):
        are_paths = all(map(is_number, given.values()))
    else:
        are_paths = isinstance(given, list | tuple)
        are_paths = are_paths and all(isinstance(each, str | os.PathLike) for each in given)
    if not (are_paths and given):
        return None
    return [path for group in plan_of(given, 1).datasets for path in group]


class VerifiedDataset(msgspec.Struct):
    dataset: str
    ok: bool
    verdict: str
    # Its own report's figures.
    stats: dict[str, Any]


class SeveralFigures(Figures, kw_only=True):
    datasets: list[VerifiedDataset]
    tokens: int

    def summary(self, findings: list[Finding]) -> Summary:
        cells = [
            [each.dataset, f"{each.stats.get('tokens', 0):,}", each.verdict]
            for each in self.datasets
        ]
        rows = [("data", f"{count(self.tokens, 'token')} in {count(len(cells), 'dataset')}")]
        table = Table("Each alone", ["dataset", "tokens", "verdict"], cells)
        return Summary(verdict(findings), rows, tables=[table])


def verify_each(
    paths: list[StrPath],
    verify: Callable[[StrPath], Report],
    open_dataset: Callable[[StrPath], Dataset] | None,
) -> Report:
    """With `open_dataset`, they must also be fit to be trained together."""
    reports = [verify(path) for path in paths]
    idle = Counter(f.message for each in reports for f in each.findings if f.code == "flag-unused")
    findings, verified, sound = [], [], []
    for path, report in zip(paths, reports, strict=True):
        for finding in report.findings:
            # A flag is reported as unused once, and only if no dataset used it.
            if finding.code != "flag-unused":
                findings.append(_placed(finding, str(path)))
            elif idle.pop(finding.message, 0) == len(paths):
                findings.append(finding)
        headline = report.summary().headline
        verified.append(VerifiedDataset(str(path), report.ok, headline, report.stats))
        if open_dataset and report.ok:
            sound.append(open_dataset(path))
    findings += _faults_between([dataset for dataset in sound if dataset.splits])
    tokens = sum(each.stats.get("tokens", 0) for each in verified)
    return Report(findings, SeveralFigures(datasets=verified, tokens=tokens))


def _placed(finding: Finding, dataset: str) -> Finding:
    where = finding.where or Where()
    if where.file:
        return finding
    return msgspec.structs.replace(finding, where=msgspec.structs.replace(where, file=dataset))


def _faults_between(datasets: list[Dataset]) -> list[Finding]:
    try:
        require_compatible(datasets)
    except Error as error:
        return [error.finding]
    findings = []
    for ours, theirs in permutations(datasets, 2):
        train = theirs.splits.get("train")
        for name, held_out in ours.splits.items():
            if (
                train is not None
                and name != "train"
                and train.has_documents
                and held_out.has_documents
            ):
                found = leak_into_train(train.indexed, held_out.indexed, name)
                about = f" That train split is the one of {theirs.path}."
                findings += [msgspec.structs.replace(f, message=f.message + about) for f in found]
    return findings
