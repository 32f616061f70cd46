import numpy as np
import pytest

import tokenproof
from tests.conversion.test_tokens import forge, is_sound, refused, source_of, token_files
from tests.conversion.test_tokens import prepared as prepared_tokens
from tests.helpers import codes, manifest, write
from tests.prepare.chat.conversations import CHATML, lines, many, model_folder, stored

CHATS = many(60)


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenproof.conversion.recipe.GROUP_TOKENS", 700)
    model = model_folder(tmp_path / "model")

    def prepare(name, records=CHATS, **options):
        source = write(tmp_path / f"{name}.jsonl", lines(records))
        tokenproof.prepare_chat(source, tmp_path / name, model, workers=1, **options)
        return tmp_path / name

    return prepare


@pytest.mark.parametrize(("old", "new"), [("bin", "parquet"), ("parquet", "bin")])
def test_the_bytes_are_those_of_prepare_on_the_same_conversations(prepared, out, old, new):
    one, two = prepared("one", CHATS[:25], layout=old), prepared("two", CHATS[25:])
    tokenproof.convert([one, two], out, layout=new, exclude=[{"document": 2, "dataset": str(two)}])
    direct = prepared("all", CHATS[:27] + CHATS[28:], layout=new)
    assert token_files(out) == token_files(direct)
    assert manifest(out)["contents"]["splits"] == manifest(direct)["contents"]["splits"]
    assert source_of(out, 27) == ("two.jsonl", 3, 4) and is_sound(out)


def rows_of(folder, split="train"):
    sequences, ends = stored(folder, split), np.fromfile(folder / f"{split}.bin.rows", "<i8")
    return [sequences[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


def test_packed_rows_stay_together_without_their_excluded_sequences(prepared, out):
    data = prepared("data", pack=True, max_length=400, val=0.2)
    rows, dropped = rows_of(data), range(9)
    tokenproof.convert(data, out, exclude=[{"document": n} for n in (*dropped, 30)])
    gone = [stored(data)[n] for n in (*dropped, 30)]
    left = ([each for each in row if each not in gone] for row in rows)
    assert rows_of(out) == list(filter(None, left)) and len(rows_of(out)) < len(rows)
    assert rows_of(out, "val") == rows_of(data, "val") and is_sound(out)
    assert tokenproof.convert(data, out, exclude=out / "excluded.jsonl").stats["up_to_date"]
    trained = sum((batch.y != -100).sum() for batch in tokenproof.load(out, 400, 1, epochs=1))
    assert trained == sum(sum(mask) for _, mask in stored(out))


def test_other_formats_are_refused(prepared, tmp_path, out):
    data = prepared("data")
    template = write(tmp_path / "other.jinja", f"Hello. {CHATML}")
    for other in (
        prepared("packed", pack=True, max_length=400),
        prepared("hello", template=template),
    ):
        assert refused([data, other], out).code == "files-differ"
    assert refused(data, out, layout="megatron").code == "bad-argument"
    tokens = prepared_tokens(tmp_path / "tokens", ["a"], tmp_path / "model")
    assert refused([data, tokens], out).code == "files-differ"


def test_verify_finds_a_mask_that_was_moved(prepared, out):
    tokenproof.convert(prepared("data"), out)
    forge(out, "train.bin.mask", [0, stored(out)[0][1].index(1)], [1, 0], "u1")
    assert codes(tokenproof.verify(out, workers=1)) == ["mask-differs", "mask-off-by-one"]
