"""The `DataKind` of BERT samples."""

from collections.abc import Iterator

from tokenproof.base.findings import Finding
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.kinds import DataKind
from tokenproof.dataset.tables.columns import Records
from tokenproof.dataset.tables.files import TableFile, first_records
from tokenproof.jobs.manifest import Manifest, checked
from tokenproof.prepare.bert import features
from tokenproof.prepare.bert.settings import BertSettings, listed_files
from tokenproof.prepare.verification import Verification


class BertKind(DataKind):
    def tables(self, path: AnyPath, manifest: Manifest) -> list[TableFile]:
        settings = checked(path, manifest.settings, BertSettings)
        return [
            TableFile(path / file.name, settings.format) for file in listed_files(path, manifest)
        ]

    def find(self, path: AnyPath, tables: list[TableFile]) -> list[TableFile]:
        first = first_records(tables)
        return tables if first and features.is_bert(first) else []

    def read(self, table: TableFile) -> Iterator[Records]:
        return features.read_samples(table)

    def lacks_padding(self, table: TableFile) -> bool:
        return features.lacks_padding(table)

    def padded_like(self, records: Records, model: Records) -> Records:
        names = (*features.BY_TOKEN, *features.BY_PREDICTION)
        return features.padded(records, {name: len(model.column(name).of(0)) for name in names})

    def verify(self, run: Verification) -> list[Finding]:
        from tokenproof.prepare.bert.verify import verify_samples

        return verify_samples(run)
