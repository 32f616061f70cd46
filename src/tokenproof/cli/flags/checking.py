"""The flags of `check`."""

import argparse

from tokenproof.cli.flags.common import (
    Parser,
    add_allow_cut,
    add_reading,
    add_spreading,
    add_token_files,
    add_workers,
)


def add_check_tokenizer(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "name_or_object",
        nargs="*",
        metavar="NAME",
        help="a hub name or NAME@REVISION, a folder, a tokenizer.json, a SentencePiece model, "
        "a tekken.json, a GGUF file, or tiktoken:ENCODING",
    )
    add("--against", metavar="NAME", help="a tokenizer that must give the same ids")
    add(
        "--text",
        action="append",
        metavar="INPUT",
        help="also try your corpus, and count its tokens; may be repeated",
    )
    add("--trust-remote-code", action="store_true", help="run code that comes with a tokenizer")
    add("--verbose", action="store_true", help="show a sentence's tokens, each with its decoding")
    add_reading(parser, "how many documents of --text to try; default: 5,000, or 5 MB")

    group = parser.add_argument_group("many tokenizers")
    add = group.add_argument
    add("--catalog", metavar="PATH", help="a list of names, JSON cards, or a folder of TOML cards")
    add("--ignore", action="append", metavar="GLOB", help="leave these out; may be repeated")
    add("--waivers", metavar="FILE", help="findings to accept, by model and code, with a reason")
    add_workers(group)


def add_check_trainer(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "trainer",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ARGS",
        help="a training script and its own arguments, after all other flags",
    )
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as with python -m")
    add("--tokenizer", metavar="NAME", help="the one that will be served; default: the trainer's")
    add("--only", metavar="CHECKS", help="some of batches,attention,loss")
    add("--tolerance", type=float, metavar="X", help="relative L2 error; default: by precision")


def add_check_weights(parser: Parser) -> None:
    add = parser.add_argument
    add("result", metavar="RESULT", help="a model's folder or a GGUF file")
    add("--against", required=True, metavar="ORIGINAL", help="a folder, hub name or PEFT adapter")
    add("--base", metavar="MODEL", help="the model before fine-tuning; default: the adapter's")


def add_check_model(parser: Parser) -> None:
    add = parser.add_argument
    add("name_or_module", metavar="NAME", help="the PyTorch model: a hub name or a folder")
    add("--against", metavar="FILE.onnx", help="the graph; default: export one")
    add(
        "--engine",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="onnxruntime (default), onnxruntime-int8, onnxruntime-cuda, onnxruntime-tensorrt, "
        "openvino or torch.compile",
    )
    add("--tolerance", type=float, metavar="X", help="relative L2 error; default: by precision")
    add(
        "--floor",
        type=float,
        metavar="X",
        help="if quantized: the least top-1 agreement, cosine or correlation",
    )
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")

    add = parser.add_argument_group("inputs").add_argument
    add("--text", action="append", metavar="INPUT", help="default: built-in sentences")
    add("--tokenizer", metavar="NAME", help="default: the model's")
    add("--inputs", metavar="FILE.npz", help="arrays, for a model without a tokenizer")
    add("--max-length", type=int, metavar="N", help="default: the model's limit, up to 4,096")
    add_reading(parser, "how many documents of --text to use; default: 32")


def add_check_server(parser: Parser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="llama-server, Ollama, vLLM or any OpenAI-compatible server")
    add("--against", required=True, metavar="MODEL", help="a folder, hub name or PEFT adapter")
    add("--data", metavar="PATH", help="a chat folder, or conversations, to replay too")
    add("--limit", type=int, metavar="N", help="how many of them; default: 16")
    add("--model", metavar="NAME", help="the server's model, if it has several")
    add("--only", metavar="CHECKS", help="some of prompt,stop,settings,probabilities,replies")
    add("--precision", metavar="NAME", help="such as bf16 or q4_k_m; default: what the server says")
    add("--tolerance", type=float, metavar="X", help="mean KL divergence; default: by precision")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds the key")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")


def add_check_overlap(parser: Parser) -> None:
    add_token_files(parser)
    add = parser.add_argument
    add(
        "--against",
        nargs="+",
        action="extend",
        metavar="INPUT",
        help="a benchmark in any input format, or token data; default: look for exact copies",
    )
    add("--words", type=int, metavar="N", help="match any N words in a row, and not whole records")
    add(
        "--boilerplate",
        type=int,
        metavar="N",
        help="match runs of words, but none that is in more than N documents",
    )
    add("--split", metavar="NAME", help="the split to search; default: train, or all for copies")
    add("--list", metavar="FILE", help="write the documents found, for convert --exclude")
    add_allow_cut(add)
    add_reading(parser, None, "all fields of --against")
    add_spreading(parser.add_argument_group("running"))
