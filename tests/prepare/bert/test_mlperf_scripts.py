import pickle
import shutil
import subprocess
import sys

import pytest

from tests.dataset.tables.examples import parsed
from tests.helpers import codes, write
from tests.prepare.bert.cases import CASES, RECORDED, digest
from tokenproof.compat.mlperf.flags import main
from tokenproof.compat.mlperf.scripts import wikipedia


def create(case, vocab, outputs, *more):
    flags = [f"--{name}={value}" for name, value in case["flags"].items()]
    inputs = ",".join(str(RECORDED / name) for name in case["inputs"])
    files = [f"--input_file={inputs}", "--output_file", ",".join(map(str, outputs))]
    return ["create_pretraining_data", *files, f"-vocab_file={vocab}", *flags, *more]


@pytest.mark.parametrize(
    "name", ["cased", "two_in_two_out", "whole_word_mask", "hostile_preserve_unused"]
)
def test_create_pretraining_data(tmp_path, vocab_of, name):
    case = CASES[name]
    outputs = [tmp_path / f"{n}.tfrecord" for n in range(case["output_count"])]
    assert main(create(case, vocab_of(case["vocab"]), outputs)) == 0
    assert digest(record for output in outputs for record in parsed(output)) == case["digest"]


@pytest.mark.parametrize(
    ("flag", "status", "is_cased"),
    [
        ("--nodo_lower_case", 0, True),
        ("--do_lower_case=0", 0, True),
        ("--do_lower_case", 0, False),
        ("--do_lower_case=maybe", 2, None),
    ],
)
def test_boolean_flags_as_absl_reads_them(tmp_path, vocab_of, flag, status, is_cased):
    case, output = CASES["cased"], tmp_path / "out"
    assert main(create(case, vocab_of(case["vocab"]), [output], flag)) == status
    assert (digest(parsed(output)) == case["digest"] if output.exists() else None) == is_cased


def test_bad_input_leaves_no_output(tmp_path, vocab, capsys):
    for name, cause in (
        ("inputs/invalid_utf8.txt", "not valid UTF-8"),
        ("inputs/*.none", "No file matches"),
    ):
        assert main(create({"flags": {}, "inputs": [name]}, vocab, [tmp_path / "out"])) == 2
        assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_pick_eval_samples_as_a_module(tmp_path, vocab):
    main(create(CASES["mlperf_512"], vocab, [tmp_path / "all"]))
    pick = [
        "pick_eval_samples",
        f"--input_tfrecord={tmp_path}/all",
        f"--output_tfrecord={tmp_path}/some",
    ]
    assert main([*pick, "--max_seq_length=128"]) == 2
    subprocess.run(
        [sys.executable, "-m", "tokenproof.compat.mlperf", *pick, "--num_examples_to_pick=155"],
        check=True,
    )
    assert digest(parsed(tmp_path / "some")) == CASES["eval_pick_155"]["digest"]


@pytest.fixture
def base(tmp_path, vocab, monkeypatch):
    shutil.copy(vocab, tmp_path / "vocab.txt")
    for name, source in (
        ("part-00000-of-00500", "kjv_a"),
        ("part-00001-of-00500", "hostile"),
        ("eval.txt", "kjv_a"),
    ):
        write(tmp_path / "results4" / name, (RECORDED / "inputs" / f"{source}.txt").read_bytes())
    monkeypatch.setenv("BASEDIR", str(tmp_path))
    return tmp_path


def test_wikipedia_pre_train_and_check_part(base, capsys):
    assert main(["wikipedia", "pre-train", "0"]) == 0
    assert (
        digest(pickle.loads((base / "train/0.pkl").read_bytes())) == CASES["mlperf_512"]["digest"]
    )
    written = (base / "train/0.pkl").stat().st_mtime_ns
    assert main(["wikipedia", "pre-train", "all"]) == 0
    assert "498 of the 500" in capsys.readouterr().out
    assert (base / "train/0.pkl").stat().st_mtime_ns == written
    assert main(["wikipedia", "pre-train", "7"]) == main(["wikipedia", "pre-train"]) == 2

    check = [
        "check_part",
        f"--tf_records={RECORDED}/expected/hostile.tfrecord.gz",
        "--preprocessed_part",
    ]
    assert main([*check, f"{base}/train/1.pkl", "--is_eval=True"]) == 0
    assert main([*check, f"{RECORDED}/tinygrad/train/1.pkl.gz"]) == 1
    assert main([*check, f"{base}/train/1.pkl", "--max_predictions_per_seq=20"]) == 2


def test_wikipedia_keeps_a_part_that_is_there(base):
    assert codes(wikipedia("pre-train", "1")) == []
    kept = write(base / "train/1.pkl", "earlier")
    assert codes(wikipedia("pre-train", "1")) == ["output-kept"]
    assert kept.read_text() == "earlier"


def test_wikipedia_pre_eval(base, monkeypatch):
    for name, value in (
        ("MAX_SEQ_LENGTH", "24"),
        ("MAX_PREDICTIONS_PER_SEQ", "4"),
        ("DUPE_FACTOR", "29"),
    ):
        monkeypatch.setenv(name, value)
    assert main(["wikipedia", "pre-eval"]) == 0
    assert (
        digest(pickle.loads((base / "eval.pkl").read_bytes())) == CASES["eval_pick_10000"]["digest"]
    )
