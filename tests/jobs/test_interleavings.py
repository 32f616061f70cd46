"""Whatever ran in a folder before, a manifest stands only beside the data of its own inputs."""

import json
import os
import random
from contextlib import suppress

import pytest

import tokenproof
from tests.helpers import jsonl, snapshot, write
from tests.jobs.test_reruns import interrupt_at
from tokenproof.base.storage import paths
from tokenproof.inputs import reader
from tokenproof.jobs.job_array import JobArray

VOCABULARY = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc0123456789"])


class Corpora:
    """Three corpora whose files have the same names, sizes and times, and some the same text."""

    def __init__(self, folder, kind):
        self.folder, self.kind = folder, kind
        self.vocab = write(folder / "vocab.txt", VOCABULARY)
        self.expected = {}
        for letter in "abc":
            self.put(letter, letter)
            self.prepare(letter, folder / f"clean-{letter}")
            self.expected[letter] = snapshot(folder / f"clean-{letter}")
        self.letters = {"a": "a", "b": "b"}

    def put(self, name, letter):
        for number in range(3):
            texts = [f"{'a' if n < 10 else letter} {number} {n // 10} {n % 10}" for n in range(30)]
            data = "\n\n".join(texts) if self.kind == "bert" else jsonl(texts)
            os.utime(write(self.folder / name / f"part-{number}", data), ns=(0, 0))

    def prepare(self, name, output, **options):
        inputs, options = self.folder / name, {"workers": 1, **options}
        if self.kind == "bert":
            return tokenproof.prepare_bert(inputs, output, self.vocab, dupe_factor=1, **options)
        part_size = 700 if self.kind == "parts" else None
        return tokenproof.prepare_tokens(inputs, output, part_size=part_size, **options)

    def letter_of(self, files):
        """Which corpus the manifest claims, after checking that the files are that corpus's."""
        digests = [entry["sha256"] for entry in json.loads(files["manifest.json"])["inputs"]]
        [letter] = (
            letter
            for letter, clean in self.expected.items()
            if digests == [e["sha256"] for e in json.loads(clean["manifest.json"])["inputs"]]
        )
        for name, data in self.expected[letter].items():
            assert name == "manifest.json" or files[name] == data, name
        return letter


def interleave(corpora, output, files, seed, steps):
    """`files` gives the output's files by name."""
    draw = random.Random(seed)
    for _ in range(steps):
        name = draw.choice("ab")
        if draw.random() < 0.15:
            corpora.letters[name] = draw.choice("abc")
            corpora.put(name, corpora.letters[name])
        total = draw.choice([1, 2, 2, 2, 2, 2, 3, 3])
        options = {
            "shard": (draw.randrange(total), total) if total > 1 else None,
            "overwrite": draw.random() < 0.8,
            "progress": interrupt_at(draw.randrange(90)) if draw.random() < 0.3 else None,
        }
        report = None
        try:
            with suppress(KeyboardInterrupt):
                report = corpora.prepare(name, output, **options)
        except tokenproof.Error as error:
            assert (error.finding.code, options["overwrite"]) == ("output-differs", False)
        found = files()
        letter = corpora.letter_of(found) if "manifest.json" in found else None
        if report and not report.stats.get("waiting_for"):
            assert letter == corpora.letters[name]


@pytest.fixture
def small_and_settled(monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 300)
    # Long enough for the file system's clock to tick, and short enough for lists to be trusted.
    monkeypatch.setattr(paths, "SETTLING_SECONDS", 0.03)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["joined", "parts", "bert"])
def test_runs_shards_stops_and_edits_in_any_order(kind, seed, tmp_path, out, small_and_settled):
    def files():
        return {path.name: path.read_bytes() for path in out.glob("[!.]*")}

    interleave(Corpora(tmp_path, kind), out, files, seed, steps=60)


@pytest.mark.parametrize("kind", ["joined", "parts", "bert"])
def test_a_shard_of_a_lookalike_corpus_is_not_taken(kind, tmp_path, out, small_and_settled):
    corpora = Corpora(tmp_path, kind)
    for name, shard in (("a", "0/2"), ("b", "0/2"), ("a", "1/2")):
        corpora.prepare(name, out, shard=shard)
    assert corpora.letter_of(snapshot(out)) == "a"


@pytest.mark.parametrize(("settling", "is_read_again"), [(0, False), (3600, True)])
def test_the_last_shard_reads_only_its_own_input_unless_a_file_was_just_written(
    settling, is_read_again, tmp_path, out, chunk_bytes, monkeypatch
):
    chunk_bytes(300)
    monkeypatch.setattr(paths, "SETTLING_SECONDS", settling)
    Corpora(tmp_path, "joined").prepare("a", out, shard="0/2")
    read, blocks = set(), reader.Reader.span_blocks

    def watched(self, file, span):
        read.add(span.number)
        return blocks(self, file, span)

    monkeypatch.setattr(reader.Reader, "span_blocks", watched)
    tokenproof.prepare_tokens(tmp_path / "a", out, shard="1/2", workers=1)
    assert (0 in read, (out / "manifest.json").exists()) == (is_read_again, True)


@pytest.mark.parametrize(("twin", "code"), [("a", "up-to-date"), ("b", "output-busy")])
def test_a_shard_that_is_overtaken_by_another_run(twin, code, tmp_path, out, monkeypatch):
    """The shard has no input of its own to hash, and so no easy way to tell the corpora apart."""
    corpora, do_shard = Corpora(tmp_path, "joined"), JobArray.run

    def overtaken(*arguments):
        for name, data in corpora.expected[twin].items():
            write(out / name, data)
        return do_shard(*arguments)

    monkeypatch.setattr(JobArray, "run", overtaken)
    try:
        [finding] = corpora.prepare("a", out, shard="0/20").findings
    except tokenproof.Error as error:
        finding = error.finding
    assert finding.code == code


@pytest.mark.parametrize("damaged", ["results", "shards", "outputs"])
def test_the_last_shard_makes_up_for_lost_work(damaged, tmp_path, out, small_and_settled):
    corpora = Corpora(tmp_path, "parts")
    corpora.prepare("a", out, shard="0/2")
    victim = min(out.glob(f".tokenproof/*/{damaged}/*"))
    victim.unlink() if damaged == "results" else write(victim, "?")
    corpora.prepare("a", out, shard="1/2")
    assert corpora.letter_of(snapshot(out)) == "a"
