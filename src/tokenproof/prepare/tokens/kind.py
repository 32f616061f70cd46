"""The `DataKind` of token data."""

import msgspec

from tokenproof.base.findings import Finding
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.kinds import DataKind
from tokenproof.dataset.sources import OriginEntry
from tokenproof.inputs.options import RecordOptions
from tokenproof.jobs.manifest import Manifest, checked
from tokenproof.prepare.tokens.contents import Contents
from tokenproof.prepare.tokens.settings import TokenSettings
from tokenproof.prepare.verification import Verification


class TokenKind(DataKind):
    def folder(self, path: AnyPath, manifest: Manifest) -> Folder:
        settings = checked(path, manifest.settings, TokenSettings)
        contents = checked(path, manifest.contents, Contents)
        return Folder(
            path=path,
            manifest=manifest,
            layout_name=settings.layout,
            dtype=contents.dtype,
            vocabulary_size=contents.vocabulary_size,
            counts=msgspec.to_builtins(contents.splits),
            origins=[OriginEntry(RecordOptions.of(settings), manifest.inputs)],
            val=settings.val,
            delimiter=settings.eot,
            end_id=contents.end_id,
            is_in_parts=settings.part_size is not None,
        )

    def verify(self, run: Verification) -> list[Finding]:
        from tokenproof.prepare.tokens.verify import verify_tokens

        return verify_tokens(run)
