"""The PyTorch model that an export must match."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tokenproof.base.arguments import bad_argument
from tokenproof.base.extras import require
from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import cause_of, listing
from tokenproof.check.model import feeds
from tokenproof.check.model.feeds import DECODER_IDS, IDS, MASK, TYPES, Arrays
from tokenproof.check.model.graph import Graph
from tokenproof.check.model.pooling import Step, embedding_steps, with_pooled
from tokenproof.check.weights.check import require_libraries
from tokenproof.tokenizer.model_home import is_adapter, model_home
from tokenproof.tokenizer.pretrained import from_pretrained, quiet_transformers

_AGAINST = Hint(
    "Name the PyTorch model by its hub name or folder, and pass the graph as {--against}."
)
_BASE_OUTPUTS = {"last_hidden_state", "pooler_output", "token_embeddings", "sentence_embedding"}


@dataclass
class Original:
    name: str
    module: Any
    commit: str | None = None
    # The path of `module` within the model that was named, if it is only a part of that.
    prefix: str = ""
    # Inputs that the graph takes, and that the model would not get by default.
    also_given: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    # For a model of sentence-transformers: what makes its embedding from its states.
    embedding_steps: dict[str, Step] = field(default_factory=dict)

    def __call__(self, feed: Arrays) -> Arrays:
        torch = require("torch", "model", "check model")
        try:
            with torch.no_grad():
                outputs = self.forward(self.tensors(feed))
        except Exception as error:  # Whatever the user's model raises.
            raise_if_out_of_memory(error)
            shapes = listing(f"{name} {array.shape}" for name, array in feed.items())
            raise Error(
                "original-failed",
                f"The PyTorch model does not run on {shapes} ({cause_of(error)}).",
                Where(self.name),
                Hint("Pass {--inputs} with arrays that it takes, or a smaller {--max-length}."),
            ) from error
        arrays = {name: feeds.as_array(each) for name, each in outputs.items()}
        return with_pooled(feed, arrays, self.embedding_steps)

    def tensors(self, feed: Arrays) -> dict[str, Any]:
        torch = require("torch", "model", "check model")
        weight = next((w for w in self.module.parameters() if w.is_floating_point()), torch.ones(1))
        tensors = {n: torch.tensor(a) for n, a in feeds.completed(feed, self.also_given).items()}
        return {
            name: tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)
            for name, tensor in tensors.items()
        }

    def forward(self, tensors: dict[str, Any], module: Any = None) -> dict[str, Any]:
        """`module` stands in for the model itself, as its compiled form does."""
        module = self.module if module is None else module
        names = [self._parameter_for(name) for name in tensors]
        if None in names:
            return feeds.named_arrays(module(*tensors.values()))
        keywords = dict(zip(map(str, names), tensors.values(), strict=True))
        if "use_cache" in self._parameters:
            keywords["use_cache"] = False
        return feeds.named_arrays(module(**keywords))

    def takes(self, name: str) -> bool:
        return self._parameter_for(name) is not None

    def token_inputs(self, has_types: bool) -> list[str]:
        """The names of the inputs that the model gets when they are made from text."""
        usual = [IDS, MASK, *[TYPES] * has_types]
        if not self.takes(IDS):
            return usual[: len(self.required_parameters) or None]
        is_two_part = self.config.get("is_encoder_decoder") and not self.prefix
        return [name for name in [*usual, *[DECODER_IDS] * bool(is_two_part)] if self.takes(name)]

    @cached_property
    def pretrained(self) -> Any:
        """The transformers model that this is or wraps, if any."""
        parts = self.module.modules()
        return next((part for part in parts if hasattr(part, "base_model_prefix")), None)

    @cached_property
    def config(self) -> dict[str, Any]:
        return {} if self.pretrained is None else dict(self.pretrained.config.to_dict())

    @property
    def is_causal(self) -> bool:
        can_generate = self.pretrained is not None and self.pretrained.can_generate()
        return bool(can_generate) and not self.config.get("is_encoder_decoder")

    @property
    def precision(self) -> str:
        kinds = {str(weight.dtype).removeprefix("torch.") for weight in self.module.parameters()}
        return next((kind for kind in ("bfloat16", "float16") if kind in kinds), "float32")

    @property
    def required_parameters(self) -> list[str]:
        return [name for name, each in self._parameters.items() if each.default is each.empty]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Dropout is off meanwhile, and the caller's model is left as it was."""
        cudnn = require("torch", "model", "check model").backends.cudnn
        # On a GPU, convolutions would keep only ten bits of a float32's fraction.
        allowed_tf32, cudnn.allow_tf32 = cudnn.allow_tf32, False
        modes = [(part, part.training) for part in self.module.modules()]
        self.module.eval()
        try:
            yield
        finally:
            cudnn.allow_tf32 = allowed_tf32
            for part, was_training in modes:
                part.training = was_training

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        try:
            every = inspect.signature(self.module.forward).parameters
        except ValueError:  # A traced module has no signature.
            return {}
        return {n: p for n, p in every.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}

    def _parameter_for(self, name: str) -> str | None:
        if name in self._parameters or self.pretrained is self.module:
            return name if name in self._parameters else None
        return next((other for other in self._parameters if feeds.role_of(other) == name), None)


def open_original(given: Any, graph: Graph | None, trust_remote_code: bool) -> Original:
    torch = require("torch", "model", "check model")
    if isinstance(given, torch.nn.Module):
        original = Original(getattr(given, "name_or_path", "") or type(given).__name__, given)
    elif isinstance(given, str | os.PathLike):
        original = _load(os.fspath(given), graph, trust_remote_code)
    else:
        message = f"A {type(given).__name__} is not a model."
        raise bad_argument(message, "Pass a hub name, a folder or an nn.Module.")
    if graph is None:
        return original
    roles = {feeds.role_of(port.name) for port in graph.inputs}
    has_decoder = DECODER_IDS in roles or graph.takes_encoder_states or graph.gives("logits")
    if original.config.get("is_encoder_decoder") and IDS in roles and not has_decoder:
        original = _encoder_of(original)
    original.also_given = {role for role in roles if role and original.takes(role)}
    return original


def _encoder_of(whole: Original) -> Original:
    if whole.pretrained is not whole.module:
        return whole
    encoder = whole.module.get_encoder()
    path = next(name for name, part in whole.module.named_modules() if part is encoder)
    return replace(whole, module=encoder, prefix=f"{path}.")


def _load(name: str, graph: Graph | None, trust_remote_code: bool) -> Original:
    home = named = model_home(name, _AGAINST) if name.endswith(".onnx") else model_home(name)
    changes = None
    if is_adapter(named):
        require_libraries("Reading an adapter")
        from tokenproof.check.weights.loading import adapter_changes

        with quiet_transformers("model", "Reading an adapter"):
            changes = adapter_changes(named)
        home = changes.base
    address, commit = home.address
    source = ("model", address, commit, trust_remote_code)
    config = from_pretrained("AutoConfig", *source)
    if changes:
        config.architectures = changes.architectures or config.architectures
    module, loading = from_pretrained(
        _class_for(config, graph), *source, dtype="float32", output_loading_info=True
    )
    if changes:
        loading["missing_keys"] = set(loading["missing_keys"]) - changes.tensors.keys()
        changes.apply_to(module)
    original = Original(named.name, module, named.commit)
    if module.base_model is module:
        original.embedding_steps = embedding_steps(home)
    if missing := sorted(loading["missing_keys"]):
        message = f"The checkpoint lacks {listing(missing, 4)}, so these weights are random."
        hint = "Outputs that depend on them cannot match. Save the model that was exported."
        original.findings.append(
            Finding("weights-missing", "warning", message, Where(address), hint=hint)
        )
    return original


def _class_for(config: Any, graph: Graph | None) -> str:
    """The class to load: with the checkpoint's own head, unless the graph has no head."""
    if graph and not graph.gives("logits"):
        last = graph.outputs[0].shape or ()
        has_states = len(last) == 3 and last[2] == getattr(config, "hidden_size", None)
        if has_states or _BASE_OUTPUTS & {port.name for port in graph.outputs}:
            return "AutoModel"
    own_code = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModelFor")]
    with quiet_transformers("model", "check model") as transformers:
        known = [name for name in config.architectures or [] if hasattr(transformers, name)]
    return str(next(iter([*own_code, *known]), "AutoModel"))
