"""The plain reference for one document's entropies, with a full attention mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.prepare.entropy.model import EntropyModel, Tensor, entropy, torch

_QUERIES_AT_ONCE = 512


def plain_entropies(
    model: EntropyModel, tokens: NDArray[Any], carry_context: bool = False, use_window: bool = True
) -> NDArray[np.float32]:
    """Chunks have no overlap, new BOS or earlier context. Only `model`'s weights are used."""
    ids = torch.from_numpy(tokens.astype(np.int64)).to(model.output.weight.device)
    window = (model.shape.window if use_window else None) or len(ids)
    with torch.inference_mode():
        chunks = ids.split(len(ids) if carry_context else model.shape.max_seqlen)
        scores = torch.cat([entropy(_logits(model, chunk, window)) for chunk in chunks])
    return np.asarray(scores.cpu())


def _logits(model: EntropyModel, ids: Tensor, window: int) -> Tensor:
    shape = model.shape

    def normed(h: Tensor, norm: Any) -> Tensor:
        return h / (h.square().mean(-1, keepdim=True) + shape.norm_eps).sqrt() * norm.weight

    places = torch.arange(len(ids), device=ids.device)
    pairs = torch.arange(shape.head_size // 2, dtype=torch.float64, device=ids.device)
    angles = places[:, None] * shape.rope_theta ** (-2 * pairs / shape.head_size)
    cos, sin = angles.cos().float(), angles.sin().float()

    def heads(x: Tensor, turned: bool) -> Tensor:
        x = x.view(len(ids), -1, shape.head_size).transpose(0, 1)
        a, b = x[..., 0::2], x[..., 1::2]
        x = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2) if turned else x
        return x.repeat_interleave(shape.heads // len(x), dim=0)

    h = model.tok_embeddings.weight[ids]
    for layer in model.layers:
        x, attention, mixed = normed(h, layer.attention_norm), layer.attention, []
        q = heads(attention.wq(x), turned=True)
        k = heads(attention.wk(x), turned=True)
        v = heads(attention.wv(x), turned=False)
        for queries in places.split(_QUERIES_AT_ONCE):
            stop = int(queries[-1]) + 1
            distance = queries[:, None] - places[:stop]
            scores = q[:, queries] @ k[:, :stop].transpose(1, 2) / shape.head_size**0.5
            scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
            mixed.append(scores.softmax(dim=-1) @ v[:, :stop])
        h = h + attention.wo(torch.cat(mixed, dim=1).transpose(0, 1).flatten(1))
        x, ffn = normed(h, layer.ffn_norm), layer.feed_forward
        h = h + ffn.w2(torch.nn.functional.silu(ffn.w1(x)) * ffn.w3(x))
    return model.output(normed(h, model.norm))
