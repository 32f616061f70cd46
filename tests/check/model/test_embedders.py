"""Sentence embedders. sentence-transformers saves each, and its own output is what is exported."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer, models
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import codes, write

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    file = tiny_tokenizers.wordpiece(folder / "words")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file), pad_token="[UNK]")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 64}
    config = BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def embedder(encoder, mode, *more):
    stages = [models.Transformer(str(encoder)), models.Pooling(16, pooling_mode=mode), *more]
    return SentenceTransformer(modules=stages, device="cpu").eval()


def checked(model, folder, exported, name="sentence_embedding"):
    def engine(feed):
        with torch.no_grad():
            features = {key: torch.tensor(value) for key, value in feed.items()}
            return {name: exported(features)["sentence_embedding"].numpy()}

    model.save(str(folder), create_model_card=False)
    return tokenproof.check_model(folder, engine)


@pytest.mark.parametrize("mode", MODES)
def test_each_way_of_pooling_is_followed(mode, encoder, tmp_path):
    model = embedder(encoder, mode, models.Dense(16, 8), models.Normalize())
    assert checked(model, tmp_path, model).ok


@pytest.mark.parametrize("name", ["sentence_embedding", "output"])
@pytest.mark.parametrize("fault", ["pooling", "no Dense", "no Normalize"])
def test_an_export_that_embeds_otherwise_fails(fault, name, encoder, tmp_path):
    dense, unit = models.Dense(16, 16), models.Normalize()
    wrong = {
        "pooling": ("cls", dense, unit),
        "no Dense": ("mean", unit),
        "no Normalize": ("mean", dense),
    }
    model = embedder(encoder, "mean", dense, unit)
    report = checked(model, tmp_path, embedder(encoder, *wrong[fault]), name)
    assert not report.ok and "outputs-differ" in codes(report)


def test_the_flags_of_older_files_are_read(encoder, tmp_path):
    model = embedder(encoder, "cls")
    model.save(str(tmp_path), create_model_card=False)
    write(tmp_path / "1_Pooling/config.json", '{"pooling_mode_cls_token": true}')
    report = tokenproof.check_model(tmp_path, engine="onnxruntime")
    assert report.ok and any("must apply 1_Pooling" in each.message for each in report.findings)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)

    def forward(self, x):
        return {"hidden": self.body(x), "logits": self.head(self.body(x))}


@pytest.mark.parametrize(
    ("names", "is_ok"),
    [
        (["hidden", "logits"], True),
        (["hidden", "logits", "extra"], True),
        (["hidden"], False),
        (["hidden", "extra"], False),
    ],
)
def test_a_main_output_that_one_side_lacks_is_a_fault(names, is_ok):
    def engine(feed):
        outputs = {
            name: each.detach().numpy() for name, each in model(torch.tensor(feed["x"])).items()
        }
        return {name: outputs.get(name, np.zeros((len(feed["x"]), 5), "f4")) for name in names}

    model, x = Classifier(), np.random.default_rng(0).normal(size=(8, 4)).astype("f4")
    report = tokenproof.check_model(model, engine, inputs={"x": x})
    assert (report.ok, "output-unchecked" in codes(report)) == (is_ok, "extra" in names)
