"""Jobs in which each input file becomes one output file, so that a piece is a whole output."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec

from tokenproof.core.files import sha256_file, system_errors
from tokenproof.records.batch import Tally, Unreadable
from tokenproof.shards.pieces import Facts


class Converted(msgspec.Struct):
    """`sha256` is the output's, or None if a bad record stopped it from being written."""

    tally: Tally
    sha256: str | None
    facts: Facts


# A recipe's work: read the first path, and put the second on disk.
Convert: TypeAlias = Callable[[Path, Path], Converted]


class _Receipt(msgspec.Struct):
    input_sha256: str
    converted: Converted


class Outcome(NamedTuple):
    result: Converted | Unreadable
    reused: bool


@dataclass(frozen=True)
class FileMaker:
    convert: Convert

    def __call__(self, task: tuple[Path, Path]) -> Outcome:
        source, target = task
        receipt_path = target.with_name(f"{target.name}.receipt")
        temporary = target.with_name(f"{target.name}.{os.getpid()}.tmp")
        input_sha256 = sha256_file(source)
        with system_errors(target):
            if converted := _reusable(receipt_path, input_sha256, target):
                return Outcome(converted, reused=True)
            try:
                converted = self.convert(source, temporary)
                if converted.sha256 and sha256_file(source) == input_sha256:
                    temporary.replace(target)
                    receipt_path.write_bytes(msgspec.json.encode(_Receipt(input_sha256, converted)))
                elif converted.sha256:
                    hint = "Wait until it is written, then run the same command again."
                    raise Unreadable(
                        "input-changed", "The file changed while it was read.", hint, None
                    )
            except Unreadable as failure:
                return Outcome(failure, reused=False)
            finally:
                temporary.unlink(missing_ok=True)
        return Outcome(converted, reused=False)


def _reusable(receipt_path: Path, input_sha256: str, target: Path) -> Converted | None:
    try:
        receipt = msgspec.json.decode(receipt_path.read_bytes(), type=_Receipt)
    except (FileNotFoundError, ValueError):
        return None
    is_current = receipt.input_sha256 == input_sha256 and target.exists()
    return (
        receipt.converted
        if is_current and sha256_file(target) == receipt.converted.sha256
        else None
    )
