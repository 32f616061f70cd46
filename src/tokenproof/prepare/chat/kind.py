"""The `DataKind` of chat data."""

from dataclasses import replace

from tokenproof.base.findings import Finding
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.kinds import DataKind
from tokenproof.dataset.sources import OriginEntry
from tokenproof.inputs.options import RecordOptions
from tokenproof.jobs.manifest import Manifest, checked, damaged_manifest
from tokenproof.prepare.chat.contents import ChatContents, masked_folder
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.verification import Verification


class ChatKind(DataKind):
    def folder(self, path: AnyPath, manifest: Manifest) -> Folder:
        settings = checked(path, manifest.settings, ChatSettings)
        checked(path, manifest.contents, ChatContents)
        if not (manifest.tokenizer and settings.eot):
            raise damaged_manifest(path, "it lacks the tokenizer or the stop ids")
        origins = [OriginEntry(RecordOptions.of(settings), manifest.inputs)]
        return replace(masked_folder(path, manifest, origins), val=settings.val)

    def verify(self, run: Verification) -> list[Finding]:
        from tokenproof.prepare.chat.verify import verify_chat

        return verify_chat(run)
