"""A folder that `prepare bert` wrote, as its manifest describes it."""

from typing import NamedTuple

import msgspec

from tokenproof.core.report import Error
from tokenproof.recipes.bert.settings import BertSettings
from tokenproof.shards.manifest import Manifest, OutputName, damaged_manifest
from tokenproof.storage.paths import AnyPath


class SampleFile(msgspec.Struct):
    name: OutputName
    samples: int


class BertFolder(NamedTuple):
    """`files` are in the order of the manifest's inputs."""

    settings: BertSettings
    files: list[SampleFile]

    @classmethod
    def open(cls, path: AnyPath, manifest: Manifest) -> "BertFolder":
        try:
            settings = msgspec.convert(manifest.settings, BertSettings)
            files = msgspec.convert(manifest.contents.get("files"), list[SampleFile])
        except (msgspec.ValidationError, Error) as error:
            raise damaged_manifest(path, str(error)) from None
        if not files or len(files) != len(manifest.inputs):
            raise damaged_manifest(path, "its inputs and outputs do not pair up")
        return cls(settings, files)
