"""`check overlap`: its arguments, and which of its two checks they ask for."""

from dataclasses import replace
from functools import partial
from typing import Unpack

from numpy.typing import DTypeLike

from tokenproof.base.arguments import bad_argument, idle_flag, require_integer
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.splits import SPLIT_ORDER
from tokenproof.base.storage.paths import as_path
from tokenproof.check.data.several import several_paths
from tokenproof.check.overlap.copies import check_copies
from tokenproof.check.overlap.reference import RUN_WORDS
from tokenproof.dataset.dataset import Dataset, require_compatible, require_distinct
from tokenproof.dataset.lists import ListFile
from tokenproof.dataset.opening import open_dataset_of_ids
from tokenproof.dataset.split import Split
from tokenproof.dataset.views import concat
from tokenproof.inputs.input import Inputs
from tokenproof.inputs.keywords import CutKeyword, TextKeywords, read_settings, settled_doubts
from tokenproof.inputs.options import AnyRecordOptions, RecordOptions, names_in
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.workers.executor import Executor, RunKeywords
from tokenproof.loader.opening import Paths, unlisted

MOST_WORDS = 200
# The rule of 13 words is the GPT-3 paper's, which also ignores runs in more than 10 documents.
BOILERPLATE = 10


class OverlapKeywords(TextKeywords, CutKeyword, RunKeywords):
    pass


@hints_name_keywords
def check_overlap(
    path: Paths,
    against: Inputs | None = None,
    *,
    words: int | None = None,
    boilerplate: int | None = None,
    split: str | None = None,
    list: StrPath | None = None,
    tokenizer: StrPath | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
    **keywords: Unpack[OverlapKeywords],
) -> Report:
    """Find the documents that hold a record of `against`, which is a fault.

    That is most of its question, or a short question with its choices. With `words` or
    `boilerplate`, any run of so many words is a match instead.

    `path` may be several datasets, or a plan.
    `against` is a benchmark, given as the inputs of `prepare_tokens` are, or other token data.
    Without it, exact copies of earlier documents are found: a warning. `list` names a file for the
    documents, which `convert` and `load` take as `exclude`.
    """
    running, target = Executor.of(keywords), list and ListFile(list, against)
    length = RUN_WORDS if words is None else require_integer("--words", words, 1)
    if length > MOST_WORDS:
        raise bad_argument(Hint("{--words} must be at most {}; got {}.", MOST_WORDS, length))
    most = BOILERPLATE if boilerplate is None else require_integer("--boilerplate", boilerplate, 1)
    reading, progress = read_settings(keywords), keywords.get("progress")
    fields = tuple(names_in(reading.get("text_field")))
    kind = RecordOptions if fields else AnyRecordOptions
    reader = Reader(kind(fields=fields, **reading), settled=settled_doubts(keywords))

    paths = several_paths(path) or [unlisted(path)]
    places = [as_path(each).absolute() if running.uses_ray else as_path(each) for each in paths]
    findings = Report().findings
    with running, system_errors(places[0]):
        opener = partial(open_dataset_of_ids, tokenizer=tokenizer, dtype=dtype, eot=eot)
        splits = _searched([*map(opener, places)], split, for_copies=against is None)
        running.require_visible([file.path for each in splits for file in each.ids.files])
        if against is None:
            figures, entries = check_copies(splits, running, progress, findings)
            given = reading | {"words": words, "boilerplate": boilerplate}
            idle = (name.replace("_", "-") for name, value in given.items() if value is not None)
            findings += [idle_flag(f"--{name}", Hint("it is for {--against}")) for name in idle]
        else:
            # These import Numba, which takes half a second.
            from tokenproof.check.overlap.benchmark import read_benchmark
            from tokenproof.check.overlap.decoding import Decoder
            from tokenproof.check.overlap.records import FoundRecords
            from tokenproof.check.overlap.shared import SharedWords

            decoder = Decoder.of(splits[0])
            by_records = words is None and boilerplate is None
            cuts_text = by_records and not reading.keys() & {"documents", "separator"}
            benchmark = read_benchmark(against, reader, opener, splits[0], cuts_text)
            if by_records:
                records = FoundRecords(splits[0], decoder, benchmark, findings)
                figures, entries = records.check(running, progress)
            else:
                shared = SharedWords(splits[0], decoder, benchmark, length, findings)
                figures, entries = shared.check(most, running, progress)
        if target:
            target.write(entries)
            figures.list_file = str(target.path)
    figures.path, figures.splits = " + ".join(map(str, places)), [each.name for each in splits]
    if running.shard:
        figures.shard = str(running.shard)
    return Report(findings, figures)


def _searched(datasets: list[Dataset], wanted: str | None, for_copies: bool) -> list[Split]:
    """The splits of one name are searched as one."""
    require_distinct(datasets)
    require_compatible(datasets)
    by_name: dict[str, list[Split]] = {}
    for dataset in datasets:
        if wanted:
            splits = [dataset.split(wanted)]
        else:
            splits = [*dataset.splits.values()] if for_copies else [dataset.first_split()]
        for split in splits:
            split.require_documents()
            # Only the ids are searched, so chat data and text can be joined.
            ids_alone = replace(split, mask=None, row_ends=None) if datasets[1:] else split
            by_name.setdefault(split.name if for_copies else "", []).append(ids_alone)
    framings = {each.layout.delimiter_first for own in by_name.values() for each in own}
    if for_copies and len(framings) > 1:
        cause = "Only some of these have the delimiter first, so their copies would not be equal."
        raise Error("delimiter-differs", cause, hint="Convert them to one layout first.")
    joined = [concat(own) for own in by_name.values()]
    return sorted(joined, key=lambda split: SPLIT_ORDER.index(split.name))
