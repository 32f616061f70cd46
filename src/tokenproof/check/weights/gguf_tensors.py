"""The tensors of a GGUF file, under the names and in the layouts of transformers."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import modeling_gguf_pytorch_utils as layouts
from transformers.integrations.gguf.gguf_conversion_mapping import GGUF_ARCHS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.check.weights.names import transformed
from tokenproof.check.weights.reference import Reference
from tokenproof.check.weights.tensors import LazyTensor, Tensors, computed
from tokenproof.tokenizer.gguf_file import StoredTensor, read_header

_WEIGHTS_IN_A_BLOCK = 1 << 20
_PART_NUMBER = re.compile(r"\d{5}(?=-of-\d{5}\.gguf$)")
# llama.cpp converts these as it does another architecture, for which transformers has the layout.
_SAME_LAYOUT = {"gemma": "gemma2"} | dict.fromkeys(
    ["deci", "granite", "mistral3", "olmo", "smollm3"], "llama"
)


class GgufWeights:
    def __init__(self, path: Path) -> None:
        self.header, self._stored = _read_part(path)
        parts = self.header.get("split.count")
        if isinstance(parts, int) and parts > 1:
            for number in range(2, parts + 1):
                part = path.with_name(_PART_NUMBER.sub(f"{number:05}", path.name))
                self._stored |= _read_part(part)[1] if part.exists() else {}
        self.architecture = str(self.header.get("general.architecture"))
        self._layout = _SAME_LAYOUT.get(self.architecture, self.architecture)

    @property
    def is_layout_known(self) -> bool:
        """Whether transformers knows how llama.cpp permutes or offsets these tensors."""
        known = [*layouts.TENSOR_PROCESSORS, *layouts.GGUF_SUPPORTED_ARCHITECTURES, *GGUF_ARCHS]
        return self._layout in known

    def tensors(self, reference: Reference) -> Tensors:
        """Those that the reference lacks keep their own names."""
        skeleton, names = reference.skeleton, text_names(reference)
        if skeleton and self._layout in GGUF_ARCHS:
            found = transformed(self._stored, skeleton, GGUF_ARCHS[self._layout](skeleton.config))
        else:
            found = self._renamed(reference, names)
        tensors = {names.get(name, name): tensor for name, tensor in found.items()}
        if head_and_embeddings := _head_and_embeddings(skeleton):
            head, embeddings = head_and_embeddings
            if embeddings in tensors:  # llama.cpp uses them as the head if it finds no other.
                tensors.setdefault(head, tensors[embeddings])
        return tensors

    def _renamed(self, reference: Reference, names: dict[str, str]) -> Tensors:
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        if kinds.get(self.architecture) not in gguf.MODEL_TENSORS:
            return self._stored
        name_map = gguf.get_tensor_name_map(kinds[self.architecture], len(names) // 2)
        settings = reference.settings
        if reference.skeleton:
            settings = reference.skeleton.config.get_text_config().to_dict()
        processor = layouts.TENSOR_PROCESSORS.get(self._layout, layouts.TensorProcessor)(settings)

        def own_name(name: str) -> str:
            whole = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
            for candidate in (whole, name, whole.partition(".")[2]):
                if (found := name_map.get_name(candidate, (".weight", ".bias"))) in self._stored:
                    return str(found)
            return ""

        tensors, used = {}, set()
        for name in names:
            # transformers fuses two stacks of experts that llama.cpp may keep apart.
            halves = [own_name(name.replace("gate_up_proj", h)) for h in ("gate_proj", "up_proj")]
            if own := own_name(name):
                tensors[name] = _in_layout(self._stored[own], own, processor)
                used.add(own)
            elif all(halves):
                tensors[name] = _fused(*(self._stored[half] for half in halves))
                used.update(halves)
        return tensors | {name: each for name, each in self._stored.items() if name not in used}


def text_names(reference: Reference) -> dict[str, str]:
    """The names of the text model's tensors, by those that they have in a model for text alone."""
    model = reference.skeleton
    if model is None:
        return {name: name for name in reference.tensors}
    names = [name for name in model.state_dict() if name in reference.tensors]
    if model.config.get_text_config() is model.config:
        return {name: name for name in names}
    decoder = _path_of(model.get_decoder(), model) + "."
    head = _path_of(model.get_output_embeddings(), model) + "."
    return {
        name.replace(decoder, "model.", 1): name
        for name in names
        if name.startswith((decoder, head))
    }


def rope_tensors(skeleton: Any) -> Tensors:
    """llama.cpp stores some kinds of rope scaling as tensors, which the settings decide."""
    config = skeleton and skeleton.config.get_text_config()
    rope, made = getattr(config, "rope_parameters", None) or {}, {}
    if rope.get("rope_type") == "llama3":
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config, torch.device("cpu"))[0]
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        made["rope_freqs.weight"] = plain / scaled
    if rope.get("rope_type") == "longrope":
        for side in ("long", "short"):
            made[f"rope_factors_{side}.weight"] = torch.tensor(rope[f"{side}_factor"])
    return {name: LazyTensor(tuple(each.shape), "F32", each.clone) for name, each in made.items()}


def _path_of(module: Any, model: Any) -> str:
    return str(next((name for name, each in model.named_modules() if each is module), ""))


def _head_and_embeddings(model: Any) -> list[str]:
    if model is None or model.get_output_embeddings() is None:
        return []
    modules = (model.get_output_embeddings(), model.get_input_embeddings())
    return [f"{_path_of(module, model)}.weight" for module in modules]


def _in_layout(tensor: LazyTensor, own_name: str, processor: Any) -> LazyTensor:
    def read() -> torch.Tensor:
        values = tensor.values()
        try:
            return torch.from_numpy(processor.process(values.numpy(), own_name).weights)
        except ValueError:  # Its shape is another model's, which the comparison will say.
            return values

    return computed(tensor.shape, read, tensor)


def _fused(gate: LazyTensor, up: LazyTensor) -> LazyTensor:
    if gate.shape != up.shape or len(gate.shape) < 2:
        return gate
    shape = (*gate.shape[:-2], 2 * gate.shape[-2], gate.shape[-1])
    return computed(shape, lambda: torch.cat([gate.values(), up.values()], -2), gate, up)


def _read_part(path: Path) -> tuple[dict[str, Any], Tensors]:
    entries, stored = read_header(path, "bad-model")
    return entries, {name: _lazy(path, name, each) for name, each in stored.items()}


def _lazy(path: Path, name: str, stored: StoredTensor) -> LazyTensor:
    if stored.kind not in gguf.GGML_QUANT_SIZES:
        return LazyTensor(stored.shape, f"type {stored.kind}", None)
    kind = gguf.GGMLQuantizationType(stored.kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    end = stored.start + math.prod(stored.shape) // weights * size
    if not stored.shape or stored.shape[-1] % weights or end > path.stat().st_size:
        cause = f"This GGUF file is cut short or damaged: it lacks the data of {name}."
        raise Error("bad-model", cause, Where(str(path)), "Convert or copy it again.")
    try:
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except NotImplementedError:
        return LazyTensor(stored.shape, kind.name, None)
    bits = 8 * size / weights if weights > 1 else None
    return LazyTensor(stored.shape, kind.name, partial(_dequantized, path, stored), bits)


def _dequantized(path: Path, stored: StoredTensor) -> torch.Tensor:
    kind = gguf.GGMLQuantizationType(stored.kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    values = np.empty(math.prod(stored.shape), np.float32)
    with system_errors(path), path.open("rb") as file, np.errstate(all="ignore"):
        file.seek(stored.start)
        for start in range(0, len(values), _WEIGHTS_IN_A_BLOCK):
            block = values[start : start + _WEIGHTS_IN_A_BLOCK]
            raw = np.fromfile(file, np.uint8, len(block) // weights * size)
            block[:] = gguf.dequantize(raw, kind)
    return torch.from_numpy(values.reshape(stored.shape))
