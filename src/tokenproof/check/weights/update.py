"""Judges the share of the update that was kept, says where it is lost, and names the cause."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import count, listing
from tokenproof.check.weights.compare import (
    KeptShare,
    TensorComparison,
    rule_out_rounding,
    share_of,
)

_LAYER = re.compile(r"(.*?)\.(\d+)\.(.*)")
# With the slack of `is_near`, rounding may cost the model or a layer a tenth of its update.
_LEAST_AFTER_ROUNDING = 0.95
_KEEP_IT = (
    "Load the base with dtype=torch.float32, merge, and save in float32. Convert and quantize "
    "from that. A server that loads it as bfloat16 would round it again."
)


class LayerPosition(NamedTuple):
    """`model.layers.3.mlp.up_proj.weight` is in layer 3 of the stack `model.layers`."""

    stack: str
    layer: str
    kind: str


def place_of(name: str) -> LayerPosition:
    found = _LAYER.fullmatch(name := name.removesuffix(".weight"))
    return LayerPosition(*found.groups()) if found else LayerPosition("", "", name)


def layer_of(name: str) -> str:
    """A tensor outside the layers counts as a layer of its own."""
    stack, layer, kind = place_of(name)
    return f"{stack}.{layer}" if stack else kind


def _kind_of(name: str) -> str:
    stack, _, kind = place_of(name)
    return f"{stack}.*.{kind}" if stack else kind


def _whole(_: str) -> str:
    return "the whole model"


# The ways to group tensors, from the coarsest.
_GROUPINGS: list[Callable[[str], str]] = [_whole, layer_of, _kind_of, str]


def shares_by(
    group_of: Callable[[str], str], tensors: list[TensorComparison]
) -> dict[str, KeptShare]:
    groups: dict[str, list[TensorComparison]] = {}
    for tensor in tensors:
        groups.setdefault(group_of(tensor.name), []).append(tensor)
    return {name: share for name, own in groups.items() if (share := share_of(own))}


def judge_update(tensors: list[TensorComparison], file: str) -> tuple[list[Finding], set[str]]:
    """The findings, and the tensors whose update they call lost."""
    tensors = [tensor for tensor in tensors if tensor.projection.update]
    rule_out_rounding(tensors)
    candidates = []
    for group_of in _GROUPINGS:
        if groups := _wrong_groups(group_of, tensors):
            members = [tensor for tensor in tensors if group_of(tensor.name) in groups]
            candidates.append((groups, members))
    if not candidates:
        return _hidden(tensors, file), set()
    exact = (each for each in candidates if _is_just_these(each[1], tensors))
    groups, members = next(exact, candidates[0])
    lost = {tensor.name for _, own in candidates for tensor in own}
    return [_loss(groups, members, file)], lost


def _wrong_groups(group_of: Callable[[str], str], tensors: list[TensorComparison]) -> list[str]:
    wrong = []
    for name, share in shares_by(group_of, tensors).items():
        least, most = sorted([1, share.if_rounded])
        # It is usual that rounding takes a norm's small update. A layer's must survive.
        if group_of is _whole or (group_of is layer_of and name[-1].isdigit()):
            least = max(least, _LEAST_AFTER_ROUNDING)
        if not share.is_near(min(max(share.kept, least), most)):
            wrong.append(name)
    return wrong


def _is_just_these(lost: list[TensorComparison], tensors: list[TensorComparison]) -> bool:
    """Whether no part of them is sound, and no part of the others is wrong."""
    names, overall = {tensor.name for tensor in lost}, share_of(lost)
    assert overall
    others = [tensor for tensor in tensors if tensor.name not in names]
    for group_of in _GROUPINGS:
        shares = shares_by(group_of, lost).values()
        has_sound = any(each.is_near(1) and not each.is_near(overall.kept) for each in shares)
        if has_sound or _wrong_groups(group_of, others):
            return False
    return True


def _loss(groups: list[str], lost: list[TensorComparison], file: str) -> Finding:
    share = share_of(lost)
    assert share
    is_whole = groups == [_whole("")]
    place = listing(groups, 6)
    rounding = max(lost, key=lambda tensor: tensor.projection.update).rounding
    if rounding != torch.float32 and share.if_rounded < 1 and share.is_near(share.if_rounded):
        message = (
            f"Rounding to {str(rounding).removeprefix('torch.')} has left {share.kept:z.2f} of the "
            f"update in {place}. The rest was too small, and fell back onto the base's values."
        )
        hint = _KEEP_IT
    elif share.is_near(0):
        message = (
            f"The update is absent from {place}: the share that is there is {share.kept:z.2f}."
        )
        hint = (
            "Save the model that `merge_and_unload` returns. Merge into weights of 16 bits or "
            "more, since a quantized base rounds the update away."
        )
        if not is_whole:
            hint = "The merge or the export skipped these. Merge with PEFT's `merge_and_unload`."
    else:
        message = f"It holds {share.kept:z.2f} times the update in {place}."
        hint = (
            "Look for another lora_alpha or rank, an ignored use_rslora or pattern, an adapter "
            "from another step, or one that was merged twice, as into both of two tied tensors."
        )
    where = Where(file, module=None if is_whole else groups[0])
    return Finding("update-lost", "fault", message, where, 1, round(share.kept, 3), hint)


def _hidden(tensors: list[TensorComparison], file: str) -> list[Finding]:
    whole = share_of(tensors)
    hint = "Check the file from which this one was quantized."
    if whole and whole.is_hidden:
        message = (
            f"The noise of this format hides the update: its share is {whole.kept:z.2f}, give or "
            f"take {whole.noise:z.2f}."
        )
        return [Finding("not-checked", "fault", message, Where(file), hint=hint)]
    if layers := [name for name, each in shares_by(layer_of, tensors).items() if each.is_hidden]:
        message = (
            f"The update is there, but noise hides its share in {count(len(layers), 'layer')}: "
            f"{listing(layers, 4)}."
        )
        return [Finding("not-checked", "warning", message, Where(file), hint=hint)]
    return []
