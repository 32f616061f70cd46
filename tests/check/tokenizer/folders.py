"""Small, healthy model folders, to be broken in one way each."""

import json

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import write
from tests.tiny_tokenizers import END

OPEN, CLOSE, BOS, PAD = "<|im_start|>", "<|im_end|>", "<|bos|>", "<|pad|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


class Folder:
    """The parsed files of a model: `file`, `settings`, `config` and `generation`."""

    def __init__(self, path, file):
        self.path = path
        self.file = json.loads(file.read_text())
        self.settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 64}
        self.config = {"model_type": "gpt2", "vocab_size": 320, "n_positions": 64}
        self.generation = {}

    @property
    def vocab(self):
        return self.file["model"]["vocab"]

    def added(self, content):
        return next(entry for entry in self.file["added_tokens"] if entry["content"] == content)

    def rename(self, token, name):
        self.vocab[name] = self.vocab.pop(token)
        for entry in self.file["added_tokens"]:
            entry["content"] = name if entry["content"] == token else entry["content"]

    def lead_with(self, *tokens):
        lead = [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        self.file["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [*lead, first],
            "pair": [*lead, first, second],
            "special_tokens": {t: {"id": t, "ids": [self.vocab[t]], "tokens": [t]} for t in tokens},
        }

    def save(self):
        names = ["tokenizer", "tokenizer_config", "config", "generation_config"]
        contents = [self.file, self.settings, self.config, self.generation]
        for name, content in zip(names, contents, strict=True):
            write(self.path / f"{name}.json", json.dumps(content))
        return self.path

    def check(self, **options):
        return tokenproof.check_tokenizer(self.save(), **options)


def chat(path):
    folder = Folder(path, tiny_tokenizers.bpe(path, special=(END, OPEN, CLOSE, BOS, PAD)))
    roles = {"bos_token": BOS, "eos_token": CLOSE, "pad_token": PAD}
    folder.settings |= {**roles, "chat_template": TEMPLATE}
    folder.config |= {f"{role}_id": folder.vocab[token] for role, token in roles.items()}
    folder.generation["eos_token_id"] = [folder.vocab[CLOSE], folder.vocab[END]]
    return folder


def wordpiece(path):
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    return Folder(path, tiny_tokenizers.wordpiece(path, decoder=decoder))


def byte_fallback(path):
    """Like Llama 2's."""
    folder = Folder(path, tiny_tokenizers.without_words(path))
    folder.vocab.update({f"<0x{byte:02X}>": len(folder.vocab) + byte for byte in range(256)})
    folder.file["model"]["byte_fallback"] = True
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    folder.file["decoder"] = {"type": "Sequence", "decoders": steps}
    return folder


def faults(report):
    return {finding.code: finding for finding in report.findings if finding.severity == "fault"}


def alarms(report):
    """Its faults and warnings, but for the warning that transformers is not installed."""
    loud = [finding for finding in report.findings if finding.severity != "note"]
    return [finding for finding in loud if finding.code != "loader-not-compared"]
