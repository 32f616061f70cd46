"""Build today's tokenizers from the packages that their makers publish.

    python tools/modern_tokenizers.py [OUT]

It needs the `test` extra and PyPI, and prints OUT. That is a folder in the user's cache by default,
and is built only once.

OUT/makers/NAME    the maker's own file: llama3.model and qwen.tiktoken (tiktoken ranks),
                   mistral.model (SentencePiece), tekken.json (Mistral's newer form)
OUT/NAME/          the same tokenizer as transformers converts it, with a chat template
OUT/templates/     real chat templates, from TRL. NAME_training.jinja marks the trained
                   spans of NAME.jinja with {% generation %}.

None of it is ours, so never commit it.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PACKAGES = ["llama-models==0.3.0", "mistral-common==1.13.1", "dashscope==2.0.2", "trl==1.20.0"]
MAKERS = {
    "llama3.model": "llama_models/llama3/tokenizer.model",
    "qwen.tiktoken": "dashscope/resources/qwen.tiktoken",
    "mistral.model": "mistral_common/data/tokenizer.model.v1",
    "tekken.json": "mistral_common/data/tekken_240911.json",
}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_SPECIAL = [
    "begin_of_text",
    "end_of_text",
    "reserved_special_token_0",
    "reserved_special_token_1",
    "finetune_right_pad_id",
    "step_id",
    "start_header_id",
    "end_header_id",
    "eom_id",
    "eot_id",
    "python_tag",
]


def unpack(out):
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *PACKAGES]
        subprocess.run(pip, check=True, capture_output=True)
        for wheel in Path(folder).glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(folder)
        (out / "makers").mkdir(parents=True, exist_ok=True)
        for name, source in MAKERS.items():
            shutil.copy(Path(folder, source), out / "makers" / name)
        shutil.copytree(Path(folder, "trl/chat_templates"), out / "templates", dirs_exist_ok=True)


def save(out, name, tokenizer, template, bos, eos):
    from tokenizers.processors import TemplateProcessing

    if bos:
        tokenizer.post_processor = TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    folder = out / name
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    shutil.copy(out / "templates" / f"{template}.jinja", folder / "chat_template.jinja")


def build(out):
    from tokenizers import normalizers
    from transformers import LlamaTokenizer
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.integrations.mistral import convert_tekken_tokenizer

    unpack(out)
    makers = out / "makers"

    special = [
        f"<|{n}|>" for n in LLAMA3_SPECIAL + [f"reserved_special_token_{i}" for i in range(2, 247)]
    ]
    llama = TikTokenConverter(
        str(makers / "llama3.model"), WORDS % r"\p{N}{1,3}", extra_special_tokens=special
    )
    save(out, "llama3", llama.converted(), "llama3_1", "<|begin_of_text|>", "<|eot_id|>")

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    qwen = TikTokenConverter(
        str(makers / "qwen.tiktoken"), WORDS % r"\p{N}", extra_special_tokens=special
    ).converted()
    qwen.normalizer = normalizers.NFC()
    qwen.add_tokens(
        [
            "<tool_call>",
            "</tool_call>",
            "<tool_response>",
            "</tool_response>",
            "<think>",
            "</think>",
        ]
    )
    save(out, "qwen", qwen, "qwen3", None, "<|im_end|>")

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(makers / "mistral.model", Path(folder, "tokenizer.model"))
        save(
            out,
            "mistral",
            LlamaTokenizer.from_pretrained(folder).backend_tokenizer,
            "mistral",
            "<s>",
            "</s>",
        )

    tekken = convert_tekken_tokenizer(str(makers / "tekken.json")).backend_tokenizer
    save(out, "tekken", tekken, "mistral_v3", "<s>", "</s>")


def main(out):
    out.mkdir(parents=True, exist_ok=True)
    with (out / "built").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)  # Several test processes may ask at once.
        stamp.seek(0)
        if stamp.read() != " ".join(PACKAGES):
            build(out)
            stamp.truncate(0)
            stamp.write(" ".join(PACKAGES))
    print(out)


if __name__ == "__main__":
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    main(Path(sys.argv[1]) if sys.argv[1:] else cache / "tokenproof-tests" / "modern")
