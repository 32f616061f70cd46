"""`manifest.json`: what an output was made from, and what it holds. See docs/formats.md.

It holds no times and nothing about the workers, so the same job always gives the same manifest.
"""

import os
import re
from functools import cache, partial
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Damaged, Error, Where
from tokenproof.base.hints import Hint, Option
from tokenproof.base.storage.paths import AnyPath, head_of, local_path, path_from, recorded_places
from tokenproof.base.version import __version__
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.formats import format_by_name
from tokenproof.inputs.ledger import Ledger
from tokenproof.tokenizer.makers import TIKTOKEN

Checked = TypeVar("Checked")

FILENAME = "manifest.json"
REJECTED = "rejected.jsonl"
FORMAT = "tokenproof-manifest"
VERSION = 1
MAX_BYTES = 1_000_000_000
CONVERTED_TOKENS, CONVERTED_CHAT = "convert", "convert-chat"

# Outputs get deleted when they are replaced, so a manifest may name nothing outside its folder.
OutputName = Annotated[
    str, msgspec.Meta(pattern=r"^[^./\\\x00][^/\\\x00]*(/[^./\\\x00][^/\\\x00]*){0,2}$")
]


class InputEntry(msgspec.Struct, omit_defaults=True):
    """`path` is as the user gave it, and `relative_path` starts at the folder."""

    name: str
    split: str
    path: str | None
    relative_path: str | None
    bytes: int | None
    sha256: str
    sha256_of: Literal["bytes", "documents"]
    records: int
    documents: int
    rejected: int
    repaired: int
    # How many valid records were left out, and how many of those are validation data.
    left_out: int = 0
    in_val: int = 0
    # Set if it was read as one text, though its name or its start says otherwise.
    is_text: bool = False


class OutputEntry(msgspec.Struct):
    name: OutputName
    bytes: int
    sha256: str


class Artifact(msgspec.Struct, omit_defaults=True):
    """A tokenizer or model: its hub name and commit, or its path as the user gave it."""

    name: str
    commit: str | None
    sha256: str
    # For a local file: its path relative to the output folder.
    relative_path: str | None = None

    def seen_from(self, folder: AnyPath) -> "Artifact":
        is_local = self.sha256 and not self.commit and os.path.exists(self.name)
        if self.relative_path or not is_local:
            return self
        return msgspec.structs.replace(self, relative_path=path_from(folder, self.name))

    def place(self, folder: AnyPath) -> str:
        """Where to load it from. A path is absolute here, so that it is no hub name."""
        if self.commit:
            return f"{self.name}@{self.commit}"
        if self.name.startswith(TIKTOKEN):
            return self.name
        places = recorded_places(folder, self.name, self.relative_path)
        return next(filter(os.path.exists, places), places[-1])


# What `convert` records for another tool's ids, if it is not told their tokenizer.
UNKNOWN_TOKENIZER = Artifact("unknown", None, "")


class Manifest(msgspec.Struct, kw_only=True):
    """`settings` decide the output's bytes. `contents` describe them, in the recipe's own terms."""

    format: str = FORMAT
    version: int = VERSION
    written_by: str = f"tokenproof {__version__}"
    recipe: str
    settings: dict[str, Any]
    tokenizer: Artifact | None = None
    model: Artifact | None = None
    contents: dict[str, Any]
    outputs: list[OutputEntry]
    inputs: list[InputEntry]
    # Why each other file of the input folders was not read, by its path.
    left_out: dict[str, str] | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_converted(self) -> bool:
        return self.recipe in (CONVERTED_TOKENS, CONVERTED_CHAT)

    @property
    def is_of_older_release(self) -> bool:
        """Its rules for reading and rendering may have given other ids than today's do."""
        return bool(re.match(r"tokenproof 0\.[1-4]\.", self.written_by))

    @property
    def command(self) -> str:
        return "convert" if self.is_converted else f"prepare {self.recipe}"

    def is_known_by_hash(self, entry: InputEntry) -> bool:
        """False for the manifest of a converted dataset, which a later release may rewrite."""
        return not (self.is_converted and entry.name == FILENAME)

    def require_artifact(self, name: str, sha256: str | None) -> None:
        """Raise unless this is the tokenizer or model that was used. Bytes have no `sha256`."""
        recorded, kind = self.tokenizer or self.model, "model" if self.model else "tokenizer"
        if sha256 != (recorded and recorded.sha256):
            used = f"{recorded.name} with SHA-256 {recorded.sha256}" if recorded else "bytes"
            cause = f"This is not the {kind} that the data was made with, which is {used}."
            raise Error(
                f"{kind}-differs",
                cause,
                Where(name),
                Hint("Pass {} with a copy of it.", Option(f"--{kind}")),
            )

    def figures(self) -> dict[str, Any]:
        """What the report of every recipe says about its output."""
        artifact = self.tokenizer or self.model
        counts = ("records", "documents", "rejected", "repaired", "left_out")
        return {
            "files": [entry.name for entry in self.outputs],
            "model" if self.model else "tokenizer": artifact.name if artifact else "bytes",
            "commit": artifact and artifact.commit,
            **{name: sum(getattr(entry, name) for entry in self.inputs) for name in counts},
        }

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class _Heading(msgspec.Struct):
    format: str
    version: int


def input_entries(corpus: Corpus, ledger: Ledger, output: AnyPath) -> list[InputEntry]:
    path_to = cache(partial(path_from, output))
    entries = []
    for each, digest, account in zip(corpus.inputs, corpus.digests(), ledger.accounts, strict=True):
        path, relative_path = None if each.size is None else each.name, None
        if path and local_path(each.file):
            folder = path_to(os.path.dirname(path))
            relative_path = folder and os.path.normpath(os.path.join(folder, each.base_name))
        name = each.base_name if path else each.name
        entry = InputEntry(
            name=name,
            split=each.split,
            path=path,
            relative_path=relative_path,
            bytes=each.size,
            sha256=digest[0],
            sha256_of=digest[1],
            records=account.records,
            documents=account.documents,
            rejected=account.rejected,
            repaired=account.repaired,
            left_out=account.left_out,
            in_val=account.in_val,
            is_text=each.is_text and format_by_name(each.name) != "text",
        )
        entries.append(entry)
    return entries


def is_manifest(path: AnyPath) -> bool:
    """Whether a file is one of ours, even if it is cut short or of another version."""
    try:
        return path.is_file() and FORMAT.encode() in head_of(path, 4096)
    except OSError:
        return False


def read_manifest(folder: AnyPath) -> Manifest:
    path = folder / FILENAME
    with system_errors(path):
        if path.stat().st_size > MAX_BYTES:
            raise damaged_manifest(folder, "it is too large")
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    try:
        heading = msgspec.json.decode(data, type=_Heading)
        if heading.format != FORMAT:
            raise damaged_manifest(folder, f"its format is not {FORMAT}")
        if heading.version != VERSION:
            raise Error(
                "manifest-version",
                f"The manifest has format version {heading.version}; this release reads {VERSION}.",
                Where(str(path)),
                "Upgrade tokenproof.",
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (ValueError, RecursionError) as error:
        raise damaged_manifest(folder, str(error)) from None
    if manifest.is_of_older_release:
        _upgrade(manifest)
    return manifest


def _upgrade(manifest: Manifest) -> None:
    """Add the keys that older releases did not write."""
    if manifest.is_converted:
        manifest.contents["allow_cut"] = True  # It may have been given, and was not recorded.
    if manifest.recipe == "tokens":
        # Release 0.2 named the reference only if it was also the engine.
        engine = str(manifest.contents.get("engine"))
        manifest.contents.setdefault("reference", engine if "tokenizers " in engine else None)


def checked(folder: AnyPath, value: object, kind: type[Checked]) -> Checked:
    """A manifest's settings or contents, as the recipe's own type."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, Error) as error:
        raise damaged_manifest(folder, str(error)) from None


def damaged_manifest(folder: AnyPath, cause: str) -> Damaged:
    return Damaged(
        "manifest-damaged",
        f"This is not a whole tokenproof manifest: {cause}.",
        Where(str(folder / FILENAME)),
        Hint("Copy it again, or prepare the data again with {--overwrite}."),
    )
