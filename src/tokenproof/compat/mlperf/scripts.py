"""What the four scripts do, as thin calls into the BERT recipe and `diff`."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenproof.base.arguments import bad_argument, require_integer
from tokenproof.base.files import StagedFile, system_errors
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.report.report import Figures, Report
from tokenproof.base.report.summary import Summary
from tokenproof.base.wording import count, listing
from tokenproof.check.diff.check import diff
from tokenproof.dataset.tables import tfrecord
from tokenproof.dataset.tables.files import opened, read_table
from tokenproof.inputs.batch import Unreadable
from tokenproof.jobs.workers.pool import Pool, worker_count
from tokenproof.prepare.bert.features import row_shape
from tokenproof.prepare.bert.samples import Run
from tokenproof.prepare.bert.settings import PRESETS, BertSettings, picked
from tokenproof.prepare.bert.text import read_text
from tokenproof.prepare.bert.vocabulary import find_vocabulary

_PARTS = 500
_EVAL_SAMPLES = 10_000
_VARIABLES: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(
        ("max_seq_length", "max_predictions_per_seq", "random_seed", "dupe_factor"), int
    ),
    **dict.fromkeys(("masked_lm_prob", "short_seq_prob"), float),
}


def create_pretraining_data(
    input_file: str, output_file: str, vocab_file: str, **flags: Any
) -> Report:
    settings = BertSettings(**flags)
    inputs: list[Path] = []
    for pattern in input_file.split(","):
        # The original skips a pattern without a match, and takes matches in the disk's order.
        matches = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern))
        if not matches:
            raise Error(
                "input-missing", "No file matches this.", Where(pattern), "Check --input_file."
            )
        inputs += map(Path, matches)
    outputs = [Path(name) for name in output_file.split(",")]
    _require_apart([*inputs, Path(vocab_file)], outputs)
    samples = _write(find_vocabulary(vocab_file).ids, settings, (inputs, outputs))
    return _written(outputs, samples)


def pick_eval_samples(
    input_tfrecord: str,
    output_tfrecord: str,
    num_examples_to_pick: int = _EVAL_SAMPLES,
    **lengths: int,
) -> Report:
    source, output = Path(input_tfrecord), Path(output_tfrecord)
    _require_apart([source], [output])
    wanted = require_integer("--num_examples_to_pick", num_examples_to_pick, 1)
    if not (count := _count_of_shape(source, lengths)):
        raise Error("no-records", "There are no records to pick from.", Where(input_tfrecord))
    copies = np.bincount(picked(count, wanted), minlength=count).tolist()
    with _replacing(output) as temporary, opened(source) as (_, file):
        staged = StagedFile(temporary)
        pairs = zip(tfrecord.payloads(file), copies, strict=True)
        tfrecord.write_payloads(staged, (payload for payload, times in pairs for _ in range(times)))
        staged.finish()
    return _written([output], wanted)


def wikipedia(step: str, part: str | None = None) -> Report:
    base, findings = Path(os.environ.get("BASEDIR", "wiki")), []
    given = {name: _variable(name.upper(), kind) for name, kind in _VARIABLES.items()}
    flags = PRESETS["mlperf"] | {name: value for name, value in given.items() if value is not None}
    settings = BertSettings(**flags, format="pickle")  # type: ignore[arg-type]
    if step == "pre-eval":
        settings = msgspec.structs.replace(settings, eval_pick=_EVAL_SAMPLES)
        jobs = {base / "eval.pkl": base / "results4" / "eval.txt"}
    elif part == "all" or (part and part.isdecimal()):
        numbers = range(_PARTS) if part == "all" else [int(part)]
        jobs = {
            base / "train" / f"{n}.pkl": base / "results4" / f"part-{n:05}-of-{_PARTS:05}"
            for n in numbers
        }
        jobs = {output: source for output, source in jobs.items() if not output.exists()}
        if kept := len(numbers) - len(jobs):
            findings.append(
                Finding("output-kept", "note", f"{kept:,} existing files were kept as they are.")
            )
        absent = [source for source in jobs.values() if not source.exists()]
        if part == "all" and 0 < len(absent) < _PARTS:
            jobs = {output: source for output, source in jobs.items() if source.exists()}
            message = f"{len(absent)} of the {_PARTS} parts are not there, and this is the first."
            findings.append(Finding("parts-missing", "warning", message, Where(str(absent[0]))))
    else:
        raise bad_argument("pre-train needs a part's number, or all.")
    write = partial(_write, find_vocabulary(base / "vocab.txt").ids, settings)
    workers = worker_count(_variable("NUM_WORKERS", int))
    with Pool(write, max(1, min(workers, len(jobs)))) as pool:
        samples = sum(pool.map(([source], [output]) for output, source in jobs.items()))
    return Report(findings, _written(list(jobs), samples).figures)


def check_part(
    preprocessed_part: str, tf_records: str, is_eval: bool = False, **lengths: int
) -> Report:
    """As in the original, `is_eval` changes nothing."""
    _count_of_shape(Path(tf_records), lengths)
    return diff(tf_records, preprocessed_part)


def _require_apart(inputs: list[Path], outputs: list[Path]) -> None:
    for path in {each.resolve() for each in inputs} & {each.resolve() for each in outputs}:
        cause = "The output would take the place of this input."
        raise Error("input-is-output", cause, Where(str(path)), "Give the output another name.")


def _write(
    ids: dict[str, int], settings: BertSettings, files: tuple[list[Path], list[Path]]
) -> int:
    inputs, outputs = files
    try:
        run = Run(b"".join(map(read_text, inputs)), ids, settings)
    except Unreadable as failure:
        raise Error(failure.code, failure.cause, Where(str(inputs[0])), failure.hint) from None
    with ExitStack() as stack:
        for number, output in enumerate(outputs):
            run.write(stack.enter_context(_replacing(output)), number, len(outputs))
    return len(run.order)


@contextmanager
def _replacing(output: Path) -> Iterator[Path]:
    temporary = output.with_name(f".{output.name}.{os.getpid()}.partial")
    with system_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(output)
        finally:
            temporary.unlink(missing_ok=True)


def _count_of_shape(path: Path, lengths: dict[str, int]) -> int:
    """Count the records, and refuse other lengths than the given ones, as the originals do."""
    widths, count = row_shape(BertSettings(**PRESETS["mlperf"] | lengths)).widths, 0  # type: ignore[arg-type]
    for records in read_table(path, "tfrecord"):
        for name, width in widths.items():
            found = np.diff(records.column(name).offsets)
            if (wrong := found != width).any():
                raise Error(
                    "bad-shape",
                    f"The field has {found[wrong][0]} values, not {width}.",
                    Where(str(path), record=count + int(wrong.argmax()), field=name),
                    "Pass the --max_seq_length and --max_predictions_per_seq that made the file.",
                )
        count += records.count
    return count


def _variable(name: str, kind: Callable[[str], Any]) -> Any:
    try:
        return kind(os.environ[name]) if name in os.environ else None
    except ValueError:
        raise bad_argument(
            f"The variable {name} is {os.environ[name]!r}, which is no number."
        ) from None


class _Written(Figures, kw_only=True):
    files: list[str]
    samples: int

    def summary(self, findings: list[Finding]) -> Summary:
        headline = f"Wrote {count(self.samples, 'sample')} in {count(len(self.files), 'file')}."
        return Summary(headline, [("files", listing(self.files))] if self.files else [])


def _written(outputs: list[Path], samples: int) -> Report:
    return Report([], _Written(files=list(map(str, outputs)), samples=samples))
