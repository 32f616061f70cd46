"""The hints of `prepare`, each followed."""

import re
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from tests import tiny_tokenizers
from tests.check.tokenizer import folders
from tests.helpers import jsonl, prose
from tests.hints.following import Case, after, each_of
from tests.prepare.entropy.recorded_files import HUB

TOKENS, BERT = "prepare tokens a.jsonl -o out", "prepare bert a.txt -o out --vocab vocab.txt"
TEXT, CSV = (TOKENS.replace("jsonl", suffix) for suffix in ("txt", "csv"))
DOCUMENTS = {"a.jsonl": jsonl(prose(1, 40))}
SPECIALS = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"
SENTENCES = {"a.txt": "a b a\nb b\n\nb a\na a b\n", "vocab.txt": f"{SPECIALS}a\nb\n"}
LATIN_1 = {"a.txt": "Un café noir.\nEt un autre.\n".encode("latin-1")}
PARAGRAPHS = {"a.txt": "".join(f"line {number}.\n\n" for number in range(600))}
WAYS_TO_CUT = ["--documents line", "--documents blank-line", "--separator ."]
SKIP, REPAIR = "--on-error skip", "--on-error repair"


def bpe():
    tiny_tokenizers.bpe(Path("tok"))


def without_words():
    tiny_tokenizers.without_words(Path("tok"))


def wordpiece():
    tiny_tokenizers.wordpiece(Path("tok"))


def with_leading_end():
    folder = folders.chat(Path("tok"))
    folder.lead_with(folders.END)
    folder.save()


def with_bos(**settings):
    folder = folders.chat(Path("tok"))
    folder.lead_with(folders.BOS)
    folder.settings |= {"eos_token": folders.END, **settings}
    folder.save()


def with_end_of_text_as_unknown():
    folder = folders.chat(Path("tok"))
    folder.file["model"]["unk_token"] = folders.END
    folder.save()


def cut_stream():
    table = pa.table({"text": ["a"]})
    with pa.ipc.new_stream("a.arrow", table.schema) as writer:
        writer.write(table)
    Path("a.arrow").write_bytes(Path("a.arrow").read_bytes()[:-8])


def shown_flag(hint):
    return re.search(r"--ignore ('.*?'|\S*\w)", hint)[0]


def with_line(line):
    return [{"a.jsonl": jsonl(["good"]) + line + b"\n"}]


def quoted_way(number):
    """The command that the refusal of an expanded glob spells out."""
    return lambda hint: f"prepare tokens a.jsonl -o out {re.findall('`(.*?)`', hint)[number]}"


FOLDER = "prepare tokens in -o out"
SPLITS = {"in/train.txt": "a", "in/val.txt": "b"}
SPLIT_REMEDIES = [shown_flag, "--include 'train*'", "--val-input in/val.txt", "--include '*'"]
CASES = [
    Case(
        "name its encoding with --encoding",
        [LATIN_1],
        f"{TEXT} --documents line",
        ["--encoding latin-1", REPAIR, SKIP],
    ),
    Case(REPAIR, [SENTENCES, {"a.txt": b"caf\xe9\nb\n\nc\n\nd\n"}], BERT, [REPAIR, SKIP]),
    Case(
        "Save the file as UTF-8",
        [LATIN_1, bpe],
        "check tokenizer tok --text a.txt",
        ["--encoding latin-1"],
    ),
    Case("Save the file as UTF-8", [SENTENCES, {"vocab.txt": b"\xe9\n"}], BERT, [after(SENTENCES)]),
    Case(REPAIR, with_line(rb'{"text": "\ud800"}'), TOKENS, [REPAIR, SKIP]),
    Case(SKIP, with_line(b"bad"), TOKENS, [SKIP]),
    Case(SKIP, with_line(b"7"), TOKENS, [SKIP]),
    Case(
        "choose another with --text-field",
        [{"a.jsonl": '{"b": "x"}\n{"b": "y", "text": "y"}'}],
        TOKENS,
        ["--text-field b", SKIP],
    ),
    Case(
        "tsv-unquoted if quotes",
        [{"a.csv": 'n\ttext\n1\t"a" b\n2\tc\n'}],
        CSV,
        ["--input-format tsv-unquoted", SKIP],
    ),
    Case(
        "quotes are ordinary characters",
        [{"a.csv": 'n\ttext\n1\t"a\n2\tc\n'}],
        CSV,
        ["--input-format tsv-unquoted"],
    ),
    Case(
        "or choose it with --text-field", [{"a.csv": "n,body\n1,a\n"}], CSV, ["--text-field body"]
    ),
    Case(
        "Choose the text column with",
        [lambda: parquet.write_table(pa.table({"body": ["a"]}), "a.parquet")],
        "prepare tokens a.parquet -o out",
        ["--text-field body"],
    ),
    Case(
        "Copy the file again, or name its encoding",
        [{"a.txt": "odd"}],
        f"{TEXT} --encoding utf-16-le",
        ["--encoding latin-1"],
    ),
    Case(
        "a name that Python knows", [LATIN_1], f"{TEXT} --encoding western", ["--encoding cp1252"]
    ),
    Case(
        "If it is text, name its encoding",
        [{"a.txt": "Plain text.".encode("utf-16-le")}],
        TEXT,
        ["--encoding utf-16-le", "--encoding utf-8"],
    ),
    Case(
        "To read the records, pass --input-format json",
        [{"a.txt": jsonl(["a"])}],
        TEXT,
        ["--input-format json", "--input-format text"],
    ),
    Case(
        "If it is part of the text, pass --documents file",
        [{"a.txt": "a\n<|endoftext|>\nb"}],
        TEXT,
        ["--separator '<|endoftext|>'", "--documents file"],
    ),
    Case(
        "If the file is plain text already",
        [{"a.jsonl": "word " * 99_999}],
        f"{TOKENS} --workers 1",
        ["--input-format text"],
        {"inputs.json_lines.MAX_RECORD_BYTES": 2000, "inputs.reader.CHUNK_BYTES": 1000},
    ),
    Case(
        "Make smaller documents with --documents line",
        [PARAGRAPHS, without_words],
        f"{TEXT} --tokenizer tok",
        WAYS_TO_CUT,
        {"inputs.plain_text.MAX_UNCUT_BYTES": 2000, "inputs.reader.CHUNK_BYTES": 1000},
    ),
    Case(
        "save it as plain text and use",
        [PARAGRAPHS, without_words],
        f"{TEXT} --tokenizer tok",
        WAYS_TO_CUT,
        {
            "tokenizer.cuts.MAX_UNCUT_BYTES": 2000,
            "prepare.tokens.encode.STRETCH_CHARACTERS": 1000,
        },
    ),
    Case(
        "Make smaller documents with --documents or",
        [PARAGRAPHS],
        f"{TEXT} --layout megatron",
        WAYS_TO_CUT,
        {"dataset.layouts.megatron.LONGEST_SEQUENCE": 100},
    ),
    Case(
        "Pass a smaller --part-size",
        [DOCUMENTS],
        f"{TOKENS} --layout llmc --part-size 1MB",
        ["--part-size 1kB"],
        {"dataset.layouts.llmc._MOST_TOKENS": 2000},
    ),
    Case(
        "If that line is the header, pass --text-field",
        [{"a.csv": "Made,today\nid,text\n1,a\n"}],
        CSV,
        ["--text-field text"],
    ),
    Case(
        "or its start will do, pass --allow-cut",
        [cut_stream],
        "prepare tokens a.arrow -o out",
        ["--allow-cut"],
    ),
    Case(
        "To read both kinds, pass --include",
        [{"in/a.jsonl": jsonl(["a" * 200]), "in/it's.txt": "b" * 99}],
        FOLDER,
        [shown_flag, "--include '*'", "--input-format text"],
        {"inputs.folders._LESSER_BYTES": 50},
    ),
    Case(
        "To take every file as a text",
        [{"in/a.jsonl": jsonl(["a" * 50]), "in/b.txt": "b" * 200}],
        FOLDER,
        [shown_flag, "--include '*'", "--input-format text"],
        {"inputs.folders._LESSER_BYTES": 50},
    ),
    Case(
        "Or let it finish",
        [{"in/a.jsonl": jsonl(["a"]), "in/b.jsonl.part": "{"}],
        FOLDER,
        [shown_flag, after(lambda: Path("in/b.jsonl.part").unlink())],
    ),
    Case(
        "Check --where",
        with_line(b""),
        f"{TOKENS} --where text=bad",
        [f"{TOKENS} --where text=good"],
    ),
    Case(
        "correct its name in --where",
        with_line(b""),
        f"{TOKENS} --where txet=good",
        [f"{TOKENS} --where text=good"],
        untried=("--on-error",),
    ),
    Case(
        "To read both, pass --include",
        [{"in/a.jsonl": jsonl(["a"]), "in/a.jsonl.1": jsonl(["b"])}],
        FOLDER,
        [shown_flag, "--include '*'"],
    ),
    Case(
        "or choose files with --include",
        [{"in/a.jsonl": jsonl(["a"]), "in/index.csv": "name,size\na,1\n"}],
        FOLDER,
        [shown_flag, "--include '*.jsonl'"],
        untried=("--text-field", "--input-format"),
    ),
    Case(
        "Check --include and --ignore",
        [{"in/a.py": "a"}],
        f"{FOLDER} --include '*.pi'",
        ["--include '*.py'", f"{FOLDER} --ignore '*.c'"],
    ),
    Case("If all are meant, pass --include", [SPLITS], FOLDER, SPLIT_REMEDIES),
    *(
        Case(
            hint,
            [{"a.csv": 'n\ttext\n1\t"a\n2\tb"\n'}],
            CSV,
            ["--input-format tsv-unquoted", "--input-format csv"],
        )
        for hint in ("If quotes are ordinary text in this", "If the cell is right as it is")
    ),
    Case("Give --val-input those to validate on", [SPLITS], FOLDER, SPLIT_REMEDIES),
    Case(
        "pass --special-tokens parse",
        [bpe, {"a.jsonl": jsonl([f"a{tiny_tokenizers.END}"] * 3)}],
        f"{TOKENS} --tokenizer tok",
        ["--special-tokens parse", "--special-tokens text"],
    ),
    Case(
        "Pass --eot with a token: ",
        [DOCUMENTS, with_end_of_text_as_unknown],
        f"{TOKENS} --tokenizer tok",
        [f"--eot '{folders.END}'", f"--eot '{folders.CLOSE}'"],
    ),
    Case(
        "Pass --no-bos.",
        [DOCUMENTS, lambda: with_bos(add_bos_token=False)],
        f"{TOKENS} --tokenizer tok",
        ["--no-bos --overwrite"],
    ),
    Case(
        "for BOS alone, as they do",
        [DOCUMENTS, with_bos],
        f"{TOKENS} --tokenizer tok --layout llmc",
        ["--eot none --overwrite", "--no-bos --overwrite"],
    ),
    Case(
        "To match it, pass --no-bos",
        [DOCUMENTS, with_bos],
        f"{TOKENS} --tokenizer tok --layout megatron",
        ["--no-bos --overwrite"],
    ),
    Case(
        "Leave out --dtype, which gives",
        [DOCUMENTS, bpe],
        f"{TOKENS} --tokenizer tok --dtype uint8",
        [f"{TOKENS} --tokenizer tok"],
    ),
    Case("Pass a smaller --val", [DOCUMENTS], f"{TOKENS} --val 0.9999", ["--val 0.5"]),
    Case(
        "Pass a larger --val",
        [PARAGRAPHS],
        f"{TEXT} --val 0.02",
        [f"{flag} --overwrite" for flag in WAYS_TO_CUT],
    ),
    Case(
        "Pass a larger --val",
        [DOCUMENTS],
        f"{TOKENS} --val 0.0001",
        ["--val 0.5 --overwrite"],
        untried=("--documents", "--separator"),
    ),
    Case(
        "Choose another --layout.",
        [DOCUMENTS, wordpiece],
        f"{TOKENS} --tokenizer tok --layout llmc",
        ["--layout bin"],
    ),
    Case(
        "Pass --eot none.",
        [DOCUMENTS, with_leading_end],
        f"{TOKENS} --tokenizer tok --layout llmc",
        ["--eot none"],
    ),
    Case(
        "Leave out --eot none",
        [DOCUMENTS],
        f"{TOKENS} --layout llmc --eot none",
        [f"{TOKENS} --layout llmc", "--layout bin"],
    ),
    Case(
        "Pass --eot with a token",
        [DOCUMENTS, lambda: tiny_tokenizers.bpe(Path("tok"), special=("<a>", "<b>"))],
        f"{TOKENS} --tokenizer tok",
        ["--eot '<a>'", "--eot 3", "--eot none"],
    ),
    Case("Pass --eot with ", [DOCUMENTS], f"{TOKENS} --eot 300", ["--eot 0", "--eot none"]),
    Case(
        "shows what is lost",
        [DOCUMENTS, lambda: folders.wordpiece(Path("tok")).save()],
        f"{TOKENS} --tokenizer tok",
        ["check tokenizer tok --text a.jsonl"],
    ),
    Case(
        "Pass --overwrite to replace it",
        [DOCUMENTS, TOKENS],
        f"{TOKENS} --val 0.5",
        ["--overwrite"],
    ),
    Case(
        "Pass --overwrite to replace them",
        [DOCUMENTS, {"out/train.bin": "theirs"}],
        TOKENS,
        ["--overwrite"],
    ),
    Case(
        "Give every shard the same flags",
        [DOCUMENTS, f"{TOKENS} --shard 0/2"],
        f"{TOKENS} --shard 1/2 --val 0.5",
        ["--overwrite", f"{TOKENS} --shard 1/2"],
    ),
    Case("Give -o the name of a folder", [DOCUMENTS, {"out": "a file"}], TOKENS, ["-o other"]),
    Case("Give --html a new name", [DOCUMENTS], f"{TOKENS} --html a.jsonl", ["--html a.html"]),
    Case(
        "If it belongs to the flag",
        [DOCUMENTS, {"v.txt": "v", "w.txt": "w"}],
        f"{TOKENS} --val-input v.txt w.txt",
        [quoted_way(0), quoted_way(1), f"{TOKENS} --val-input '?.txt'"],
    ),
    Case("Pass --format hdf5", [SENTENCES], f"{BERT} --variable-length", ["--format hdf5"]),
    Case(
        "or --format tfrecord or pickle",
        [SENTENCES, {"vocab.txt": SPECIALS + "\n".join([*map(str, range(33_000)), "a"])}],
        f"{BERT} --format hdf5",
        ["--format tfrecord", "--format pickle"],
    ),
    Case(
        "or install a CUDA build",
        [{"a.txt": "a"}],
        f"prepare entropy a.txt -o out --model {HUB} --device cuda",
        ["--device cpu"],
        {"prepare.entropy.model.torch.cuda.is_available": lambda: False},
    ),
]


@each_of(CASES)
def test_following(case, tmp_path, monkeypatch):
    case.follow(tmp_path, monkeypatch)
