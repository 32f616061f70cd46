"""The `DataKind`s of converted folders."""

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
        return Folder(
            path=path,
            manifest=manifest,
            layout_name=settings.layout,
            dtype=contents.dtype,
            vocabulary_size=contents.vocabulary_size,
            counts=msgspec.to_builtins(contents.splits),
            origins=checked(path, manifest.contents, Lineage).origins,
            delimiter=settings.eot,
            end_id=contents.end_id,
        )

    def verify(self, run: Verification) -> list[Finding]:
        from tokenproof.conversion.verify import verify_converted

        return verify_converted(run)


class ConvertedChatKind(ConvertedTokenKind):
    def folder(self, path: AnyPath, manifest: Manifest) -> Folder:
        return masked_folder(path, manifest, checked(path, manifest.contents, Lineage).origins)
