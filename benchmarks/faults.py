"""Which planted faults `check tokenizer`, `check model` and their peers catch.

optimum needs transformers 4, so PEER_PYTHON names an interpreter with optimum-onnx and Polygraphy.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from checks import MINILM, passes_exos_check
from huggingface_hub import hf_hub_download
from measure import PEERS, print_table
from onnx import helper, numpy_helper
from setting import GPT2, Setting, main

import tokenproof

TRUNCATION = {"direction": "Right", "max_length": 128, "strategy": "LongestFirst", "stride": 0}
TOKENIZER_FAULTS: dict[str, Callable[[Any], object]] = {
    "None": lambda file: None,
    "The last 1,000 merges are lost": lambda file: file["model"].update(
        merges=file["model"]["merges"][:-1000]
    ),
    "One merge is lost": lambda file: file["model"]["merges"].pop(40_000),
    "A byte has no token": lambda file: file["model"]["vocab"].pop("Ą"),
    "Text is put in lower case": lambda file: file.update(normalizer={"type": "Lowercase"}),
    "Text is not split into words": lambda file: file["pre_tokenizer"].update(use_regex=False),
    "There is no decoder": lambda file: file.update(decoder=None),
    "Truncation is stored": lambda file: file.update(truncation=TRUNCATION),
}


def verdict(has_failed: bool) -> str:
    return "fails" if has_failed else "passes"


def tokenizer(setting: Setting) -> None:
    rows: list[list[object]] = []
    for number, (fault, plant) in enumerate(TOKENIZER_FAULTS.items()):
        (folder := setting.scratch / str(number)).mkdir()
        for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
            shutil.copy(hf_hub_download(GPT2, name), folder)
        plant(file := json.loads((folder / "tokenizer.json").read_bytes()))
        (folder / "tokenizer.json").write_text(json.dumps(file))
        ours = (tokenproof.check_tokenizer(folder, against=other).ok for other in (None, GPT2))
        rows.append([fault, *(verdict(not ok) for ok in (*ours, passes_exos_check(str(folder))))])
    print_table("GPT-2", ["Fault", "Alone", "With --against", "In the manner of exo's test"], rows)


def changed_weight(graph: Any, name: str, change: Callable[[np.ndarray], object]) -> None:
    [weight] = (each for each in graph.initializer if each.name == name)
    change(values := numpy_helper.to_array(weight).copy())
    weight.CopyFrom(numpy_helper.from_array(values, name))


def ignored_input(graph: Any, name: str, value: int) -> None:
    for node in graph.node:
        node.input[:] = ["fixed" if each == name else each for each in node.input]
    graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), "value"))
    graph.node.insert(0, helper.make_node("Sub", [name, name], ["zeros"]))
    graph.node.insert(1, helper.make_node("Add", ["zeros", "value"], ["fixed"]))


def other_epsilon(graph: Any) -> None:
    for node in (node for node in graph.node if node.op_type == "Constant"):
        if (value := numpy_helper.to_array(node.attribute[0].t)).size == 1 and 0 < value < 1e-11:
            node.attribute[0].t.CopyFrom(numpy_helper.from_array(np.full_like(value, 1e-5)))


def zeroed(table: str, rows: slice) -> Callable[[Any], None]:
    name = f"embeddings.{table}_embeddings.weight"
    return lambda graph: changed_weight(graph, name, lambda values: values[rows].fill(0))


BIAS = "encoder.layer.4.output.dense.bias"
MODEL_FAULTS: dict[str, Callable[[Any], object]] = {
    "None": lambda graph: None,
    "One bias is negated": lambda graph: changed_weight(graph, BIAS, lambda b: np.negative(b, b)),
    "LayerNorm has another epsilon": other_epsilon,
    "The attention mask is ignored": lambda graph: ignored_input(graph, "attention_mask", 1),
    "Token types are ignored": lambda graph: ignored_input(graph, "token_type_ids", 0),
    "Positions from 256 on are zero": zeroed("position", slice(256, None)),
    "The last 10,000 embeddings are zero": zeroed("word", slice(-10_000, None)),
    "The last 100 embeddings are zero": zeroed("word", slice(-100, None)),
}


def model(setting: Setting) -> None:
    paths = [setting.scratch / f"{number}.onnx" for number in range(len(MODEL_FAULTS))]
    for path, plant in zip(paths, MODEL_FAULTS.values(), strict=True):
        exported = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        plant(exported.graph)
        onnx.save(exported, path)
    script = [os.environ["PEER_PYTHON"], PEERS / "export_checks_script.py", MINILM, *paths]
    peers = json.loads(subprocess.check_output(script).splitlines()[-1])
    rows: list[list[object]] = []
    for fault, path, theirs in zip(MODEL_FAULTS, paths, peers, strict=True):
        report = tokenproof.check_model(MINILM, Path(path))
        place = "" if report.ok else f", at {report.findings[0].location}"
        rows.append([fault, verdict(not report.ok) + place, *map(verdict, theirs)])
    print_table("MiniLM", ["Fault", "tokenproof", "Polygraphy", "optimum"], rows)


if __name__ == "__main__":
    main(__doc__, tokenizer, model)
