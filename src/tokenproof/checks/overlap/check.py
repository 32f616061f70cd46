"""`check overlap`: its arguments, and which of its two checks they ask for."""

from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from tokenproof.checks.overlap.copies import check_copies
from tokenproof.checks.overlap.opening import Opened
from tokenproof.core.arguments import bad_argument, idle_flag, require_integer
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.keywords import hints_name_keywords
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Report
from tokenproof.datasets.document_lists import ListFile
from tokenproof.records.doubts import settled_by
from tokenproof.records.input import Inputs
from tokenproof.records.options import EVERY_FIELD, RecordOptions
from tokenproof.records.reader import Reader
from tokenproof.storage.paths import as_path
from tokenproof.workers.executor import Executor

WORDS, MOST_WORDS = 13, 200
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
    text_field: str | None = None,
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
    """Find the documents that share a run of `words` words with a text of `against`: a fault.

    `against` is a benchmark, given as the inputs of `prepare_tokens` are, or other token data.
    Without it, exact copies of earlier documents are found: a warning. `list` names a file for the
    documents, which `convert` and `load` take as `exclude`.
    """
    running, target = Executor(executor, workers, shard), list and ListFile(list, against)
    length = WORDS if words is None else require_integer("--words", words, 1)
    if length > MOST_WORDS:
        raise bad_argument(f"--words must be at most {MOST_WORDS}; got {length}.")
    most = BOILERPLATE if boilerplate is None else require_integer("--boilerplate", boilerplate, 1)
    reading: dict[str, Any] = {
        "text_field": text_field,
        "separator": separator,
        "input_format": input_format,
        "encoding": encoding,
    }
    options = RecordOptions(
        fields=(text_field or EVERY_FIELD,), documents=documents or "file", **reading
    )
    reader = Reader(options, settled=settled_by(documents, allow_cut))
    place = as_path(path).absolute() if executor == "ray" else as_path(path)
    with running, system_errors(place):
        opened = (opener := partial(Opened, tokenizer=tokenizer, dtype=dtype, eot=eot))(place)
        names = [split] if split else opened.splits if against is None else opened.splits[:1]
        splits = [opened.documents(name) for name in names]
        running.require_visible([file.path for each in splits for file in each.tokens.files])
        if against is None:
            report, entries = check_copies(splits, running, progress)
            given = reading | {"words": words, "boilerplate": boilerplate}
            idle = (name.replace("_", "-") for name, value in given.items() if value is not None)
            report.findings += [idle_flag(f"--{name}", "it is for --against") for name in idle]
        else:
            # These import Numba, which takes half a second.
            from tokenproof.checks.overlap.benchmark import read_benchmark
            from tokenproof.checks.overlap.shared import SharedWords

            decoder = opened.decoder(splits[0])
            benchmark = read_benchmark(against, reader, opener, splits[0])
            shared = SharedWords(splits[0], decoder, benchmark, length)
            report, entries = shared.check(most, running, progress)
        if target:
            target.write(entries)
    report.stats |= {"path": str(place), "splits": [each.split for each in splits]}
    report.stats |= {"list": str(target.path) if target else None}
    report.stats |= {"shard": str(running.shard)} if running.shard else {}
    return report
