"""The task figures of sound int8 models and of planted faults, from which the floors are set.

python -m benchmarks.floor [MODEL...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import tokenproof
from tokenproof.check.model import engines, inputs
from tokenproof.check.model.original import open_original

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dslim/bert-base-NER",
    "google-t5/t5-small",
    "distilbert/distilgpt2",
]
FAULTS = {
    "sound": lambda values: values,
    "sign flipped": np.negative,
    "one value for all inputs": None,
    "last axis shifted": lambda values: np.roll(values, 1, axis=-1),
    "rows swapped": lambda values: np.roll(values, 1, axis=0),
    "scaled by 4": lambda values: 4 * values,
}


def with_fault(engine, fault):
    first = {}

    def constant(name, values):
        vector = first.setdefault(name, values.reshape(-1, values.shape[-1])[0])
        return np.broadcast_to(vector, values.shape)

    def run(feed):
        outputs = engine(feed).items()
        return {name: fault(each) if fault else constant(name, each) for name, each in outputs}

    run.precision = "int8"
    return run


def main(models):
    for name in models:
        original = open_original(name, None, False)
        tokenizer = inputs.find_tokenizer(original, None, False)
        example = inputs.from_text(original, None, tokenizer, [], None).typical.feed
        with tempfile.TemporaryDirectory() as scratch:
            workshop = engines.Workshop(original, None, example, Path(scratch))
            engine = workshop.engine("onnxruntime-int8")
            for label, fault in FAULTS.items():
                # The sound one is checked as a graph, which is far quicker for the vocabulary.
                against = engine.graph.path if label == "sound" else with_fault(engine, fault)
                report = tokenproof.check_model(original.module, against, max_length=256)
                figures = next(iter(report.stats["engines"][0]["figures"].values()))
                shown = ", ".join(f"{key} {value:.3g}" for key, value in figures.items())
                print(f"{name}, {label}: {'passes' if report.ok else 'fails'}; {shown}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
