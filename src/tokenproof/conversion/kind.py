"""The `DataKind`s of converted folders."""

from dataclasses import replace

import msgspec

from tokenproof.base.findings import Finding
from tokenproof.base.storage.paths import AnyPath
from tokenproof.conversion.lineage import ConvertedTokenSettings, Lineage, TokenContents
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.kinds import DataKind
from tokenproof.jobs.manifest import Manifest, checked
from tokenproof.prepare.chat.contents import masked_folder
from tokenproof.prepare.verification import Verification


class ConvertedTokenKind(DataKind):
    def folder(self, path: AnyPath, manifest: Manifest) -> Folder:
        settings = checked(path, manifest.settings, ConvertedTokenSettings)
        contents = checked(path, manifest.contents, TokenContents)
        lineage = checked(path, manifest.contents, Lineage)
        return Folder(
            path=path,
            manifest=manifest,
            layout_name=settings.layout,
            dtype=contents.dtype,
            vocabulary_size=contents.vocabulary_size,
            counts=msgspec.to_builtins(contents.splits),
            origins=lineage.origins,
            delimiter=settings.eot,
            end_id=contents.end_id,
            is_in_parts=settings.part_size is not None,
            is_reordered=lineage.reordered,
        )

    def verify(self, run: Verification) -> list[Finding]:
        from tokenproof.conversion.verify import verify_converted

        return verify_converted(run)


class ConvertedChatKind(ConvertedTokenKind):
    def folder(self, path: AnyPath, manifest: Manifest) -> Folder:
        lineage = checked(path, manifest.contents, Lineage)
        folder = masked_folder(path, manifest, lineage.origins)
        return replace(folder, is_reordered=lineage.reordered)
