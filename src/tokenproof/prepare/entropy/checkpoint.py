"""Finds, validates and reads an entropy model's checkpoint, and writes one in BLT's layout."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tokenproof.base.extras import require
from tokenproof.base.files import StrPath, raise_if_out_of_memory, sha256_file, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.wording import clip, listing
from tokenproof.jobs.manifest import Artifact
from tokenproof.prepare.entropy.shape import ModelShape, bad_model, shape_from
from tokenproof.tokenizer.hub import Repository, is_hub_name

_PREFIX = re.compile(r"^(model\.)?patcher\.")
_ORIGINAL_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    **{f"{part}_proj": f"w{part}" for part in "qkvo"},
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    commit: str | None
    shape: ModelShape
    weight_files: tuple[Path, ...]

    def artifact(self) -> Artifact:
        """The digest covers the settings and the weights."""
        parts = [msgspec.json.encode(self.shape).decode(), *map(sha256_file, self.weight_files)]
        digest = hashlib.sha256(" ".join(parts).encode()).hexdigest()
        return Artifact(self.name, self.commit, digest)

    def weights(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """Exactly the tensors of `shapes`, under BLT's own names."""
        # A cluster node has its own cache, so it must fetch the file itself.
        if self.commit and not self.weight_files[0].exists():
            return find_checkpoint(f"{self.name}@{self.commit}").weights(shapes)
        found = {name: t for path in self.weight_files for name, t in _tensors(path).items()}
        if self.shape.weight_tying and "tok_embeddings.weight" in found:
            found.setdefault("output.weight", found["tok_embeddings.weight"])
        sizes = {name: tuple(getattr(tensor, "shape", ())) for name, tensor in found.items()}
        for problem, names in (
            ("are missing", [name for name in shapes if name not in found]),
            ("have no place in the model", [name for name in found if name not in shapes]),
            (
                "have another size than the settings give",
                [f"{n} is {s}, not {shapes[n]}" for n, s in sizes.items() if shapes.get(n, s) != s],
            ),
        ):
            if names:
                cause = f"Some weights {problem}: {listing(names, 3)}."
                raise bad_model(self.weight_files[0], cause)
        if broken := [name for name, tensor in found.items() if not tensor.isfinite().all()]:
            cause = f"Some weights are not finite: {listing(broken, 3)}."
            raise bad_model(self.weight_files[0], cause)
        return found


def find_checkpoint(name: StrPath, weights: StrPath | None = None) -> Checkpoint:
    """`name` is a folder, a file of weights in one, or a hub name."""
    path, repository = Path(os.path.expanduser(name)).absolute(), None
    if not path.exists() and is_hub_name(os.fspath(name)):
        repository = Repository(os.fspath(name), "model")
    if path.is_file():
        weights, folders = weights or (None if path.suffix == ".json" else path), path.parents[:2]
    else:
        folders = (path,)

    def locate(filename: str) -> Path | None:
        if repository:
            return repository.file(filename)
        return next((f / filename for f in folders if (f / filename).is_file()), None)

    order = ("config.json", "params.json") if repository else ("params.json", "config.json")
    config = locate(order[0]) or locate(order[1])
    if config is None:
        cause = "There is no params.json or config.json."
        hint = "Pass the folder of an entropy model, or its hub name."
        raise Error("model-missing", cause, Where(os.fspath(name)), hint)
    shape = shape_from(_json(config), config)
    files = [Path(weights).absolute()] if weights else _weight_files(locate, config.parent)
    if not files or not files[0].is_file():
        hint = "Name the file of weights itself, if the folder has several."
        where = Where(os.fspath(weights or name))
        raise Error("model-missing", "The weights were not found.", where, hint)
    if repository:
        return Checkpoint(repository.name, repository.commit, shape, tuple(files))
    return Checkpoint(os.path.expanduser(name), None, shape, tuple(files))


def save_checkpoint(model: Any, folder: StrPath) -> None:
    """As BLT's training saves one: `params.json` and `consolidated.pth`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shape = msgspec.to_builtins(model.shape)
    settings = {name: value for name, value in shape.items() if value is not None}
    (folder / "params.json").write_text(json.dumps({"entropy_model": settings}, indent=1))
    _torch().save({"model": model.state_dict()}, folder / "consolidated.pth")


def _weight_files(locate: Callable[[str], Path | None], folder: Path) -> list[Path]:
    if single := locate("model.safetensors"):
        return [single]
    if index := locate("model.safetensors.index.json"):
        listed = _json(index)
        owners = listed.get("weight_map", {}) if isinstance(listed, dict) else {}
        ours = [file for name, file in owners.items() if _PREFIX.match(name)] or owners.values()
        return [locate(os.path.basename(file)) or folder / file for file in sorted(set(ours))]
    if original := locate("consolidated.pth") or locate("consolidated/consolidated.pth"):
        return [original]
    return found if len(found := list(folder.glob("*.pth"))) == 1 else []


def _tensors(path: Path) -> dict[str, Any]:
    torch = _torch()
    safetensors = None
    if path.suffix == ".safetensors":
        safetensors = require("safetensors", "entropy", "This checkpoint")
    try:
        if safetensors:
            with safetensors.safe_open(path, "pt") as file:
                names = [n for n in file.keys() if _PREFIX.match(n)] or file.keys()  # noqa: SIM118
                return {_original_name(name): file.get_tensor(name) for name in names}
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return dict(saved.get("model", saved))
    except Exception as error:  # Both libraries raise many kinds.
        raise_if_out_of_memory(error)
        cause = clip(str(error), 200)
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"it asks to run {refused[1]}, and nothing was run"
        raise bad_model(path, f"This is not a file of plain weights: {cause}.") from None


def _original_name(name: str) -> str:
    return ".".join(_ORIGINAL_NAMES.get(part, part) for part in _PREFIX.sub("", name).split("."))


def _json(path: Path) -> Any:
    with system_errors(path):
        try:
            return json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise bad_model(path, f"This is not valid JSON ({error}).") from None


def _torch() -> Any:
    return require("torch", "entropy", "The entropy model")
