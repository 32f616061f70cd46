"""GGUF files with planted faults, run by the real llama.cpp and checked without it."""

import shutil
import struct

import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.check.tokenizer import folders, gguf_files
from tests.check.tokenizer.folders import BOS, CLOSE, OPEN, TEMPLATE
from tests.helpers import STORIES, codes, command, require_program, write
from tokenproof.tokenizer.gguf_file import read_gguf
from tokenproof.tokenizer.llama_cpp import PROGRAM, FromGguf

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def llama_cpp():
    require_program(PROGRAM)


@pytest.fixture
def no_llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", "")


class Tiny:
    def __init__(self, path):
        self.folder = folders.chat(path / "model")
        self.path, self.rows = path / "model.gguf", 320
        self.entries = gguf_files.from_json(self.folder.save() / "tokenizer.json", "gpt-2")
        ids = {"bos_token_id": self.folder.vocab[BOS], "eos_token_id": self.folder.vocab[CLOSE]}
        self.entries |= {**ids, "chat_template": TEMPLATE}

    def save(self):
        return gguf_files.save(self.path, self.entries, self.rows)

    def check(self):
        return tokenproof.check_tokenizer(self.save(), against=self.folder.path)


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path)


def swap(items, a, b):
    items[a], items[b] = items[b], items[a]


IN_THE_HEADER = {
    "split-pattern-missing": lambda t: t.entries.update(tokenizer_pre=None),
    "vocabulary-differs": lambda t: swap(t.entries["token_list"], 5, 6),
    "merges-differ": lambda t: t.entries["token_merges"].pop(),
    "token-type-wrong": lambda t: t.entries["token_types"].__setitem__(
        t.folder.vocab[OPEN], TokenType.NORMAL
    ),
    "id-out-of-range": lambda t: setattr(t, "rows", 200),
    "special-id-differs": lambda t: t.entries.update(bos_token_id=t.folder.vocab[OPEN]),
    "template-differs": lambda t: t.entries.update(chat_template=None),
    "wrapping-differs": lambda t: t.entries.update(add_bos_token=True),
}


def test_without_llama_cpp_a_healthy_file_says_what_was_left_out(tiny, no_llama_cpp):
    report = tiny.check()
    [finding] = report.findings
    assert (report.ok, finding.code, report.stats["probes"]) == (False, "llama-cpp-missing", 0)
    assert "No text was encoded" in finding.message
    with pytest.raises(tokenproof.Error, match="conda-forge"):
        tokenproof.check_tokenizer(tiny.folder.path / "tokenizer.json", against=tiny.path)


@pytest.mark.parametrize("code", IN_THE_HEADER)
def test_the_header_alone_shows(tiny, no_llama_cpp, code):
    IN_THE_HEADER[code](tiny)
    assert set(codes(tiny.check())) == {code, "llama-cpp-missing"}


def as_control(tiny, token):
    tiny.entries["token_list"].append(token)
    tiny.entries["token_types"].append(TokenType.CONTROL)


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (lambda t: t.entries.update(tokenizer_pre="default"), ["split-pattern-missing"]),
        (lambda t: as_control(t, "Zürich"), ["token-type-wrong"]),
        (lambda t: as_control(t, "C++"), ["token-type-wrong"]),
        (lambda t: as_control(t, "◁think▷"), []),
        (lambda t: t.entries.update(eos_token_id=t.folder.vocab["."]), ["special-id-differs"]),
        (lambda t: t.entries.update(eot_token_id=t.folder.vocab["a"]), ["special-id-differs"]),
    ],
)
def test_the_header_shows_without_a_reference(tiny, no_llama_cpp, plant, expected):
    plant(tiny)
    report = tokenproof.check_tokenizer(tiny.save())
    faults = [finding.code for finding in report.findings if finding.severity == "fault"]
    assert faults == [*expected, "llama-cpp-missing"]


@pytest.mark.parametrize(
    ("opening", "severity"), [("{# A remark. #}", "warning"), ("Hi.", "fault")]
)
def test_another_template_is_a_fault_if_it_renders_otherwise(tiny, llama_cpp, opening, severity):
    tiny.entries["chat_template"] = opening + TEMPLATE
    found = [(each.code, each.severity) for each in tiny.check().findings]
    assert found == [("template-differs", severity)]


def test_a_healthy_file_is_quiet(tiny, llama_cpp):
    assert codes(tiny.check()) == []


def test_a_reply_that_llama_cpp_does_not_stop_at(tiny, llama_cpp):
    tiny.folder.rename(CLOSE, "<|done|>")
    tiny.entries["token_list"][tiny.entries["eos_token_id"]] = "<|done|>"
    tiny.entries["chat_template"] = TEMPLATE.replace(CLOSE, "<|done|>")
    assert codes(tokenproof.check_tokenizer(tiny.save())) == []
    tiny.entries["eos_token_id"] = tiny.folder.vocab[BOS]
    assert codes(tokenproof.check_tokenizer(tiny.save())) == ["stop-token-missing"]


def test_a_file_that_llama_cpp_cannot_load(tiny, llama_cpp):
    tiny.entries["tokenizer_pre"] = "not-yet-known"
    [finding] = tiny.check().findings
    assert (finding.code, finding.severity) == ("llama-cpp-failed", "fault")
    assert "unknown pre-tokenizer type: 'not-yet-known'" in finding.message


def test_texts_get_the_same_ids_together_as_alone(tiny, llama_cpp):
    texts = ["the end ", "", f" {folders.PAD}", "a\0b\\n", f"{folders.PAD * 2}x", "<|pad", "|>"]
    together = FromGguf("", tiny.save()).encode_all(texts)
    alone = FromGguf("", tiny.path)
    assert together == [alone.encode(text) for text in texts]


@pytest.mark.slow
def test_smollm2_with_its_own_split_pattern_and_with_another(hub, tmp_path, llama_cpp):
    file = hub(SMOLLM2)
    entries = gguf_files.from_json(file, "smollm")
    reference = shutil.copy(file, tmp_path / "reference.json")
    path = gguf_files.save(tmp_path / "model.gguf", entries)
    done = command("check", "tokenizer", path, "--against", reference, "--text", STORIES)
    assert (done.returncode, "probes in llama.cpp" in done.stdout) == (0, True)

    gguf_files.save(path, entries | {"tokenizer_pre": "gpt-2"})
    [finding] = tokenproof.check_tokenizer(path, against=reference).findings
    assert finding.code == "ids-differ"
    assert len(finding.actual["text"]) <= 4
    assert any(map(str.isnumeric, finding.actual["text"]))


@pytest.mark.slow
def test_mistral_and_a_byte_that_makes_llama_cpp_stop(real, tmp_path, llama_cpp):
    model = real("makers/mistral.model")
    entries = gguf_files.from_sentencepiece(model)
    path = gguf_files.save(tmp_path / "model.gguf", entries)
    assert tokenproof.check_tokenizer(path, against=model).ok

    entries["token_list"][entries["token_list"].index("<0xF0>")] = "<lost>"
    [finding] = tokenproof.check_tokenizer(gguf_files.save(path, entries)).findings
    assert finding.code == "llama-cpp-failed"
    assert finding.message.partition("cannot encode '")[2][:1].encode()[0] == 0xF0


@pytest.mark.parametrize(
    ("header", "said"),
    [
        (struct.pack("<IQQ", 3, 0, 0), "holds no whole tokenizer"),
        (struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (struct.pack("<IQQ", 3, 0, 1 << 60), "more than 4,000,000 items"),
        (struct.pack("<IQQQ", 3, 0, 1, 1 << 60), "cut short"),
    ],
)
def test_a_header_that_cannot_be_used(tmp_path, header, said):
    with pytest.raises(tokenproof.Error, match=said):
        tokenproof.check_tokenizer(write(tmp_path / "a.gguf", b"GGUF" + header))


def test_the_header_is_read_as_the_gguf_package_wrote_it_and_damage_is_an_error(tiny):
    header, whole = read_gguf(tiny.save()), tiny.path.read_bytes()
    assert (header.tokens, header.merges) == (
        tiny.entries["token_list"],
        tiny.entries["token_merges"],
    )
    assert (header.chat_template, header.embedding_rows) == (TEMPLATE, 320)

    @given(st.integers(4, 400), st.binary(min_size=1, max_size=8))
    def damaged(place, data):
        write(tiny.path, whole[:place] + data + whole[place + len(data) :])
        try:
            assert read_gguf(tiny.path).tokens
        except tokenproof.Error as error:
            assert error.finding.code == "bad-tokenizer"

    damaged()
