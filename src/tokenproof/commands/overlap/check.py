"""`check overlap`: its arguments, and which of its two checks they ask for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from tokenproof.commands.overlap.copies import check_copies
from tokenproof.commands.overlap.reference import RUN_WORDS
from tokenproof.core.arguments import bad_argument, idle_flag, require_integer
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.hints import Hint
from tokenproof.core.progress import OnProgress
from tokenproof.dataset.lists import ListFile
from tokenproof.kinds.opening import open_dataset_of_ids
from tokenproof.records.ambiguities import settled_by
from tokenproof.records.input import Inputs
from tokenproof.records.options import AnyRecordOptions, RecordOptions, names_in, one_or_several
from tokenproof.records.reader import Reader
from tokenproof.report.keywords import hints_name_keywords
from tokenproof.report.report import Report
from tokenproof.storage.paths import as_path
from tokenproof.workers.executor import Executor

MOST_WORDS = 200
# The GPT-3 paper, whose rule of 13 words this is, also passes over runs in more than 10 documents.
BOILERPLATE = 10


@hints_name_keywords
def check_overlap(
    path: StrPath,
    against: Inputs | None = None,
    *,
    words: int | None = None,
    boilerplate: int | None = None,
    split: str | None = None,
    list: StrPath | None = None,
    tokenizer: StrPath | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
    text_field: str | Sequence[str] | None = None,
    documents: str | None = None,
    separator: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    allow_cut: bool = False,
    workers: int | None = None,
    executor: str = "local",
    shard: str | tuple[int, int] | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """Find the documents that hold a record of `against`, which is a fault.

    That is most of its question, or a short question with its choices. With `words` or
    `boilerplate`, any run of so many words is a match instead.

    `against` is a benchmark, given as the inputs of `prepare_tokens` are, or other token data.
    Without it, exact copies of earlier documents are found: a warning. `list` names a file for the
    documents, which `convert` and `load` take as `exclude`.
    """
    running, target = Executor(executor, workers, shard), list and ListFile(list, against)
    length = RUN_WORDS if words is None else require_integer("--words", words, 1)
    if length > MOST_WORDS:
        raise bad_argument(Hint("{--words} must be at most {}; got {}.", MOST_WORDS, length))
    most = BOILERPLATE if boilerplate is None else require_integer("--boilerplate", boilerplate, 1)
    reading: dict[str, Any] = {
        "text_field": one_or_several(text_field),
        "separator": separator,
        "input_format": input_format,
        "encoding": encoding,
    }
    fields = tuple(names_in(text_field))
    kind = RecordOptions if text_field else AnyRecordOptions
    options = kind(fields=fields, documents=documents or "file", **reading)
    reader = Reader(options, settled=settled_by(documents, allow_cut))
    place = as_path(path).absolute() if executor == "ray" else as_path(path)
    findings = Report().findings
    with running, system_errors(place):
        opener = partial(open_dataset_of_ids, tokenizer=tokenizer, dtype=dtype, eot=eot)
        dataset = opener(place)
        if split:
            splits = [dataset.split(split)]
        else:
            splits = [*dataset.splits.values()] if against is None else [dataset.first_split()]
        for each in splits:
            each.require_documents()
        running.require_visible([file.path for each in splits for file in each.ids.files])
        if against is None:
            figures, entries = check_copies(splits, running, progress, findings)
            given = reading | {"words": words, "boilerplate": boilerplate}
            idle = (name.replace("_", "-") for name, value in given.items() if value is not None)
            findings += [idle_flag(f"--{name}", Hint("it is for {--against}")) for name in idle]
        else:
            # These import Numba, which takes half a second.
            from tokenproof.commands.overlap.benchmark import read_benchmark
            from tokenproof.commands.overlap.decoding import Decoder
            from tokenproof.commands.overlap.records import FoundRecords
            from tokenproof.commands.overlap.shared import SharedWords

            decoder = Decoder.of(splits[0])
            by_records = words is None and boilerplate is None
            cuts_text = by_records and documents is None and separator is None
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
    figures.path, figures.splits = str(place), [each.name for each in splits]
    if running.shard:
        figures.shard = str(running.shard)
    return Report(findings, figures)
