"""Exporting the original to ONNX, for engines that were given no graph."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from tokenproof.base.extras import require
from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import cause_of
from tokenproof.check.model import feeds, pooling
from tokenproof.check.model.feeds import Arrays
from tokenproof.check.model.original import Original


def export(original: Original, example: Arrays, folder: Path) -> Path:
    """The tracing exporter is several times faster, so the newer one is only the fallback."""
    torch = require("torch", "model", "Exporting")
    require("onnx", "model", "Exporting")
    tensors = original.tensors(example)

    class ByPosition(torch.nn.Module):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.model = original.module

        def forward(self, *values: Any) -> tuple[Any, ...]:
            return tuple(original.forward(dict(zip(tensors, values, strict=True))).values())

    free = {name: _free_axes(name, example) for name in tensors}
    dimensions = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free.values())
    ways = (
        {"dynamo": False, "opset_version": 18, "dynamic_axes": free},
        {"dynamo": True, "dynamic_shapes": (dimensions,), "verbose": False},
    )
    path, failures = folder / "model.onnx", []
    outputs = [name for name in original(example) if name not in pooling.NAMES]
    names = {"input_names": list(tensors), "output_names": outputs}
    for way in ways:
        try:
            with _plain_attention(original), _silence():
                arguments = tuple(tensors.values())
                torch.onnx.export(ByPosition().eval(), arguments, str(path), **names, **way)
            return path
        except Exception as error:  # Any error of the model's code, or of the exporter.
            raise_if_out_of_memory(error)
            failures.append(cause_of(error))
    raise Error(
        "export-failed",
        f"PyTorch cannot export the model to ONNX ({failures[0]}).",
        Where(original.name),
        Hint("Export it your own way, and pass the file as {--against}."),
    )


def _free_axes(name: str, example: Arrays) -> dict[int, str]:
    axes = {0: "batch"} if feeds.batch_size(example) else {}
    if feeds.has_tokens(example) and feeds.role_of(name):
        axes[1] = "decoder_length" if name.startswith("decoder") else "length"
    return axes


@contextmanager
def _plain_attention(original: Original) -> Iterator[None]:
    """Use eager attention.

    Fused attention chooses its mask by the example's shape, and a trace would keep that choice for
    all inputs.
    """
    model = original.pretrained
    if not hasattr(model, "set_attn_implementation"):
        yield
        return
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


@contextmanager
def _silence() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield
