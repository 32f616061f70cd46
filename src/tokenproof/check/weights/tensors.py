"""A model's tensors by name. Each is read only when it is needed, and is not kept."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from tokenproof.base.files import raise_if_out_of_memory, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.wording import cause_of, listing
from tokenproof.tokenizer.hub import Home
from tokenproof.tokenizer.model_home import model_settings

# Formats that are read as they are. The others need scales, which lie in further tensors.
_PLAIN_FORMATS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.bool: "BOOL",
}


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    # The number format, as its file names it.
    format: str
    # None if that format cannot be decoded.
    read: Callable[[], torch.Tensor] | None
    # For a quantized format: how many bits a weight takes.
    bits: float | None = None

    def values(self) -> torch.Tensor:
        assert self.read
        return self.read()


Tensors = dict[str, LazyTensor]


def computed(
    shape: tuple[int, ...], read: Callable[[], torch.Tensor], *of: LazyTensor
) -> LazyTensor:
    """A tensor that is made of others. It has the format of the coarsest of them."""
    unreadable = [each for each in of if each.read is None]
    if unreadable:
        return unreadable[0]._replace(shape=shape)
    coarsest = min(of, key=lambda each: each.bits or 64)
    return coarsest._replace(shape=shape, read=read)


def stored_tensors(home: Home, filenames: tuple[str, ...]) -> tuple[Tensors, list[str]]:
    """Those of the first of these files that is there, whole or in shards, and the lost shards."""
    for filename in filenames:
        if path := home.path(filename):
            return _of_file(path), []
        if shards := _shards(home, f"{filename}.index.json"):
            tensors: Tensors = {}
            for path in filter(None, shards.values()):
                tensors |= _of_file(path)
            return tensors, [name for name, path in shards.items() if path is None]
    cause = f"There are no weights here: no {filenames[0]}, and no index of its shards."
    raise Error("model-missing", cause, Where(home.name), "Name what `save_pretrained` wrote.")


def whole_tensors(home: Home, filenames: tuple[str, ...]) -> Tensors:
    tensors, lost = stored_tensors(home, filenames)
    if lost:
        cause = f"Its index names files that are not there: {listing(lost, 3)}."
        raise Error("bad-model", cause, Where(home.name), "Get a whole copy.")
    return tensors


def _shards(home: Home, index: str) -> dict[str, Path | None]:
    files = model_settings(home, index).get("weight_map")
    names = set(map(str, files.values())) if isinstance(files, dict) else set()
    return {name: home.path(name) for name in sorted(names)}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with system_errors(path), path.open("rb") as file:
        is_pointer = file.read(23) == b"version https://git-lfs"
    if is_pointer:
        cause = "This is a Git LFS pointer, not the file itself."
        raise Error("bad-model", cause, Where(str(path)), "Run `git lfs pull`.")
    try:
        yield
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise_if_out_of_memory(error)
        is_code = "Unsupported global" in str(error)
        reason = "it holds code, which is never run" if is_code else cause_of(error, 120)
        cause = f"These weights are cut short or damaged ({reason})."
        raise Error("bad-model", cause, Where(str(path)), "Save or copy them again.") from None


def _of_file(path: Path) -> Tensors:
    tensors = {}
    with _reading(path):
        if path.suffix != ".safetensors":
            for name, tensor in _unpickled(path).items():
                kind = _PLAIN_FORMATS.get(tensor.dtype, str(tensor.dtype))
                tensors[name] = _lazy(tuple(tensor.shape), kind, tensor.detach)
            return tensors
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                read = partial(_read_safetensor, path, name)
                tensors[name] = _lazy(tuple(part.get_shape()), part.get_dtype(), read)
    return tensors


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def _lazy(shape: tuple[int, ...], kind: str, read: Callable[[], torch.Tensor]) -> LazyTensor:
    return LazyTensor(shape, kind, read if kind in _PLAIN_FORMATS.values() else None)


def _read_safetensor(path: Path, name: str) -> torch.Tensor:
    # An open file keeps the pages that were read in memory, so it is opened for each tensor.
    with _reading(path), safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor
