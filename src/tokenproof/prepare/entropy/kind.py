"""The `DataKind` of entropy shards."""

from tokenproof.base.findings import Error, Finding
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.kinds import DataKind
from tokenproof.dataset.tables.files import TableFile
from tokenproof.jobs.manifest import Manifest, damaged_manifest
from tokenproof.prepare.entropy.shard_files import find_shards, in_shard_order, no_shards
from tokenproof.prepare.verification import Verification


class EntropyKind(DataKind):
    own_flags = ("--model", "--max-error", "--mean-error")
    noun = "entropies"
    has_tokenizer = False

    def tables(self, path: AnyPath, manifest: Manifest) -> list[TableFile]:
        shards = in_shard_order([path / entry.name for entry in manifest.outputs])
        if not shards:
            raise damaged_manifest(path, "it lists no shards")
        return [TableFile(shard, "arrow-file") for shard in shards]

    def find(self, path: AnyPath, tables: list[TableFile]) -> list[TableFile]:
        if tables and tables[0].format != "arrow-file":
            return []
        return [TableFile(shard, "arrow-file") for shard in find_shards(path)]

    def missing(self, path: AnyPath) -> Error:
        return no_shards(path)

    def verify(self, run: Verification) -> list[Finding]:
        from tokenproof.prepare.entropy.verify import verify_shards

        return verify_shards(run)
