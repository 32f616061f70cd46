"""Puts an adapter's update into a loaded model, for the checks that run one."""

from typing import Any, NamedTuple

import torch

from tokenproof.base.findings import Error
from tokenproof.check.weights.reference import open_reference
from tokenproof.check.weights.tensors import Tensors
from tokenproof.tokenizer.hub import Home


class AdapterChanges(NamedTuple):
    base: Home
    # The class on which the adapter was trained, as a config names it.
    architectures: list[str]
    tensors: Tensors

    def apply_to(self, model: Any) -> None:
        """Each gets a new parameter, so that a change of the head leaves tied embeddings alone."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, tensor in self.tensors.items():
            own = name if name in parameters else name.partition(".")[2]
            if own not in parameters:  # The model was loaded without its head.
                continue
            path, _, attribute = own.rpartition(".")
            module = model.get_submodule(path)
            setattr(module, attribute, torch.nn.Parameter(tensor.values().float()))
            if module is model.get_input_embeddings():
                module.num_embeddings = model.config.get_text_config().vocab_size = tensor.shape[0]


def adapter_changes(adapter: Home) -> AdapterChanges:
    reference = open_reference(adapter)
    if reference.findings:
        raise Error.of(reference.findings[0])
    assert reference.base_home
    changed = {n: each for n, each in reference.tensors.items() if each != reference.base.get(n)}
    if reference.settings.get("quantization_config"):
        cause = "The base of this adapter is quantized, so the adapter cannot be added to it."
        hint = "Name the same model in 16 bits as base_model_name_or_path."
        raise Error("unsupported-adapter", cause, hint=hint)
    named = [type(reference.skeleton).__name__] if reference.skeleton else []
    return AdapterChanges(reference.base_home, named, changed)
