"""`verify` on files of records: they read to the end, and BERT samples obey their rules."""

from tokenproof.checks.bert.rules import Rules
from tokenproof.core.report import Damaged, Finding, Report, Where
from tokenproof.datasets.tables import TableFile
from tokenproof.recipes.bert.features import is_bert


def verify_tables(tables: list[TableFile], ids: dict[str, int] | None) -> Report:
    report = Report(stats={"format": tables[0].format, "files": len(tables), "records": 0})
    checked = dict.fromkeys(
        ["structure", *(["checksums"] if tables[0].format == "tfrecord" else [])]
    )
    for table in tables:
        try:
            rules, count = Rules(str(table.path), ids, table.lacks_padding()), 0
            for records in table.records():
                count += records.count
                if rules.samples or is_bert(records):
                    rules.check(records)
        except Damaged as damage:
            report.findings.append(damage.finding)
            continue
        report.findings += rules.findings()
        report.stats["records"] += count
        if rules.samples:
            checked |= dict.fromkeys(["BERT's rules", *(["vocabulary"] if ids else [])])
        if not count:
            where = Where(str(table.path))
            report.findings.append(Finding("no-records", "fault", "There are no records.", where))
    report.stats["checked"] = list(checked)
    return report
