"""The entropy model: a decoder whose attention looks only at the band that each query can see.

Its parameters have BLT's names. Plain twin: `reference.py`.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tokenproof.base.arguments import bad_argument
from tokenproof.base.extras import require
from tokenproof.base.hints import Hint
from tokenproof.jobs.workers.executor import Executor
from tokenproof.prepare.entropy.checkpoint import Checkpoint
from tokenproof.prepare.entropy.shape import ModelShape

torch = require("torch", "entropy", "The entropy model")
nn, functional = torch.nn, torch.nn.functional
Module: Any = object if TYPE_CHECKING else nn.Module
Tensor: TypeAlias = Any

QUERIES_AT_ONCE = {"cpu": 128, "cuda": 1024}
_MOST_MASK_VALUES_KEPT = 1 << 27


def entropy(logits: Tensor) -> Tensor:
    """Of the softmax over the last axis, in nats."""
    logs = functional.log_softmax(logits.float(), dim=-1)
    return -(logs.exp() * logs).sum(dim=-1)


class Band:
    """Which keys each query sees. Keys count from 0, and the queries are the last of them."""

    def __init__(self, first_keys: Tensor, past: int, like: Tensor) -> None:
        """`first_keys` is (batch, queries) and on the CPU; `like` gives the device and the type."""
        self._first_keys, self._past, self._dtype = first_keys.to(like.device), past, like.dtype
        step, queries = QUERIES_AT_ONCE.get(like.device.type, 128), first_keys.shape[1]
        # Fused kernels want a mask's rows aligned, so each span of keys starts at a multiple of 16.
        self._spans = [
            (start, min(start + step, queries), int(first_keys[:, start].min()) // 16 * 16)
            for start in range(0, queries, step)
        ]
        size = len(first_keys) * sum(
            (stop - start) * (past + stop - low) for start, stop, low in self._spans
        )
        self._kept = list(self._make()) if size <= _MOST_MASK_VALUES_KEPT else None

    def blocks(self) -> Iterable[tuple[slice, slice, Tensor]]:
        """Some queries, the keys that any of them sees, and the mask between the two."""
        return self._kept or self._make()

    def _make(self) -> Iterator[tuple[slice, slice, Tensor]]:
        for start, stop, low in self._spans:
            keys = torch.arange(low, self._past + stop, device=self._first_keys.device)
            is_future = keys > keys[start - stop :, None]
            hidden = is_future | (keys < self._first_keys[:, start:stop, None])
            mask = torch.zeros(hidden.shape, dtype=self._dtype, device=keys.device)
            mask.masked_fill_(hidden, -torch.inf)
            yield slice(start, stop), slice(low, self._past + stop), mask[:, None]


class _WholeMask(NamedTuple):
    """Stands in for a Band, with all queries in one block."""

    visible: Tensor

    def blocks(self) -> Iterable[tuple[slice, slice, Tensor]]:
        return [(slice(None), slice(None), self.visible)]


class _Attention(Module):  # type: ignore[misc]
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self._size, self._group = shape.head_size, shape.heads // shape.kv_heads
        self.wq = nn.Linear(shape.dim, shape.heads * self._size, bias=False)
        self.wk = nn.Linear(shape.dim, shape.kv_heads * self._size, bias=False)
        self.wv = nn.Linear(shape.dim, shape.kv_heads * self._size, bias=False)
        self.wo = nn.Linear(shape.heads * self._size, shape.dim, bias=False)

    def forward(self, x: Tensor, turns: Tensor, band: Band, memory: list[Tensor]) -> Tensor:
        """`memory` holds the earlier keys and values, if any, and is left holding these too."""
        q, k, v = (w(x).unflatten(-1, (-1, self._size)) for w in (self.wq, self.wk, self.wv))
        q, k = _rotated(q, turns), _rotated(k, turns)
        if memory:
            k, v = torch.cat([memory[0], k], dim=1), torch.cat([memory[1], v], dim=1)
        memory[:] = k, v
        if self._group > 1:
            k, v = (each.repeat_interleave(self._group, dim=2) for each in (k, v))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        attend = functional.scaled_dot_product_attention
        parts = [
            attend(q[:, :, queries], k[:, :, keys], v[:, :, keys], mask).transpose(1, 2)
            for queries, keys, mask in band.blocks()
        ]
        return self.wo(torch.cat(parts, dim=1).flatten(2))


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary embedding in float32. `turns` is complex, or (cos, sin) during an ONNX export."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if isinstance(turns, tuple):
        (cos, sin), (real, imaginary) = turns, pairs.unbind(-1)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * turns)
    return turned.flatten(-2).to(x.dtype)


class _FeedForward(Module):  # type: ignore[misc]
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.w1 = nn.Linear(shape.dim, shape.ffn_width, bias=False)
        self.w2 = nn.Linear(shape.ffn_width, shape.dim, bias=False)
        self.w3 = nn.Linear(shape.dim, shape.ffn_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return self.w2(functional.silu(self.w1(x)) * self.w3(x))
        return self.w2(functional.silu(self.w1(x), inplace=True).mul_(self.w3(x)))


class _Block(Module):  # type: ignore[misc]
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.attention, self.feed_forward = _Attention(shape), _FeedForward(shape)
        self.attention_norm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.ffn_norm = nn.RMSNorm(shape.dim, shape.norm_eps)

    def forward(self, h: Tensor, turns: Tensor, band: Band, memory: list[Tensor]) -> Tensor:
        h = h + self.attention(self.attention_norm(h), turns, band, memory)
        return h + self.feed_forward(self.ffn_norm(h))


class EntropyModel(Module):  # type: ignore[misc]
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.shape = shape
        self.tok_embeddings = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleList(_Block(shape) for _ in range(shape.n_layers))
        self.norm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.output = nn.Linear(shape.dim, shape.vocab_size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """From ids (batch, n) to logits (batch, n, vocabulary). Positions run on across EOS."""
        if torch.compiler.is_exporting():
            return self._exportable_logits(tokens)
        shape, places = self.shape, torch.arange(tokens.shape[-1])
        if tokens.dim() != 2 or not 0 < len(places) <= shape.max_seqlen:
            cause = f"The model takes (batch, n) with n from 1 to {shape.max_seqlen}"
            raise bad_argument(
                f"{cause}; got {tuple(tokens.shape)}.", "Cut longer rows into chunks."
            )
        first_keys = (places - (shape.window or len(places)) + 1).clamp(min=0).expand(tokens.shape)
        if shape.separator is not None:
            follows_end = (tokens.cpu() == shape.separator).roll(1, dims=1)
            first_keys = first_keys.maximum((places * follows_end).cummax(dim=1).values)
        return self.logits(tokens, places.float(), first_keys, [[] for _ in self.layers])

    def logits(
        self, tokens: Tensor, positions: Tensor, first_keys: Tensor, memories: list[list[Tensor]]
    ) -> Tensor:
        """`memories` has each layer's KV cache. Angles are computed in the type of `positions`."""
        h = self.tok_embeddings(tokens.to(self.output.weight.device))
        angles = self._angles(positions, h.device)
        turns = torch.complex(angles.cos().float(), angles.sin().float())
        band = Band(first_keys, memories[0][0].shape[1] if memories[0] else 0, h)
        for layer, memory in zip(self.layers, memories, strict=True):
            h = layer(h, turns, band, memory)
        return self.output(self.norm(h))

    def _exportable_logits(self, tokens: Tensor) -> Tensor:
        """ONNX has no complex numbers, and no loop whose length depends on the input."""
        h, places = self.tok_embeddings(tokens), torch.arange(tokens.shape[1], device=tokens.device)
        back = places[:, None] - places
        visible = ((back >= 0) & (back < (self.shape.window or self.shape.max_seqlen)))[None]
        if self.shape.separator is not None:
            is_end = (tokens == self.shape.separator).long()
            documents = is_end.cumsum(dim=1) - is_end
            visible = visible & (documents[:, :, None] == documents[:, None])
        angles = self._angles(places.float(), h.device)
        for layer in self.layers:
            h = layer(h, (angles.cos(), angles.sin()), _WholeMask(visible[:, None]), [])
        return self.output(self.norm(h))

    def _angles(self, positions: Tensor, device: Any) -> Tensor:
        size = self.shape.head_size
        steps = torch.arange(0, size, 2, dtype=positions.dtype) / size
        speeds = 1 / self.shape.rope_theta**steps
        return torch.outer(positions.to(device), speeds.to(device))[:, None]


def load_model(
    checkpoint: Checkpoint, device: Any = "cpu", precision: str = "fp32"
) -> EntropyModel:
    """Frozen, in eval mode, and in that precision whatever the checkpoint's type."""
    with torch.device("meta"):
        model = EntropyModel(checkpoint.shape)
    sizes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    model.load_state_dict(checkpoint.weights(sizes), assign=True)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model.to(device, dtype).requires_grad_(False).eval()
    return model


def choose_device(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        hint = Hint("Pass {--device cpu}, or install a CUDA build.")
        raise bad_argument("torch sees no CUDA device.", hint)
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")


def device_for(executor: Executor, wanted: str | None) -> str:
    """On a cluster, what counts is the nodes' GPUs, not this machine's."""
    if executor.cluster is None:
        return choose_device(wanted)
    has_gpu = executor.cluster.count("GPU") > 0
    if wanted == "cuda" and not has_gpu:
        hint = Hint("Pass {--device cpu}, or add a GPU node.")
        raise bad_argument("The Ray cluster has no GPU.", hint)
    return wanted or ("cuda" if has_gpu else "cpu")
