"""BLT's patcher, on tensors."""

import time
from collections import defaultdict
from enum import StrEnum
from typing import Any

import numpy as np

from tokenproof.base.arguments import bad_argument
from tokenproof.compat.blt.strict import Strict
from tokenproof.prepare.entropy.checkpoint import find_checkpoint
from tokenproof.prepare.entropy.model import Tensor, entropy, load_model, torch
from tokenproof.prepare.entropy.patching import RELEASED_THRESHOLD, PatchRule
from tokenproof.prepare.entropy.scoring import score
from tokenproof.prepare.entropy.shard_files import first_not_finite


class PatchingModeEnum(StrEnum):
    entropy = "entropy"
    bpe = "bpe"
    bpe_patcher = "bpe_patcher"
    space = "space"
    static = "static"
    byte = "byte"


class PatcherArgs(Strict):
    patching_mode: PatchingModeEnum = PatchingModeEnum.entropy
    patching_device: str = "cuda"
    entropy_model_checkpoint_dir: str | None = None
    realtime_patching: bool = False
    threshold: float | None = RELEASED_THRESHOLD
    threshold_add: float | None = None
    max_patch_length: int | None = None
    patch_size: float = 4.5
    patching_batch_size: int = 1
    device: str = "cuda"
    monotonicity: bool = False
    log_time: bool = False

    def build(self) -> "Patcher":
        return Patcher(self)


class Patcher:
    """Its settings are plain attributes, which may be changed between calls."""

    def __init__(self, patcher_args: PatcherArgs) -> None:
        self.patcher_args = args = patcher_args
        self.patching_mode, self.patch_size = args.patching_mode, args.patch_size
        self.threshold, self.threshold_add = args.threshold, args.threshold_add
        self.monotonicity, self.max_patch_length = args.monotonicity, args.max_patch_length
        self.log: dict[str, float] = defaultdict(float)
        self.rule()
        self.entropy_model = None
        if args.realtime_patching:
            if args.entropy_model_checkpoint_dir is None:
                raise bad_argument("realtime_patching needs entropy_model_checkpoint_dir.")
            device = args.patching_device if torch.cuda.is_available() else "cpu"
            self.entropy_model = load_model(
                find_checkpoint(args.entropy_model_checkpoint_dir), device
            )

    def rule(self, threshold: float | None = None) -> PatchRule:
        threshold = self.threshold if threshold is None else threshold
        rest = (self.threshold_add, self.monotonicity, self.max_patch_length, self.patch_size)
        return PatchRule(str(self.patching_mode), threshold, *rest)

    def patch(
        self,
        tokens: Tensor,
        include_next_token: bool = False,
        preds: Tensor | None = None,
        entropies: Tensor | None = None,
        threshold: float | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The lengths, padded with zeros on the right, and in entropy mode the scores."""
        started, rule = time.perf_counter(), self.rule(threshold)
        if tokens.dim() != 2 or not tokens.numel():
            raise bad_argument(
                f"tokens must be (batch, n) and not empty; got {tuple(tokens.shape)}."
            )
        ids = tokens.cpu().numpy().reshape(-1)
        offsets = np.arange(len(tokens) + 1) * tokens.shape[1]
        scores = self._scores(tokens, offsets, preds, entropies) if rule.mode == "entropy" else None
        flat = np.empty(0) if scores is None else scores.cpu().numpy().reshape(-1)
        if (place := first_not_finite(flat)) is not None:
            row, position = divmod(place, tokens.shape[1])
            raise bad_argument(f"The entropy at row {row}, position {position} is {flat[place]}.")
        lengths, rows = rule.lengths(ids, flat, offsets, include_next_token)
        counts = np.diff(rows)
        padded = np.zeros((len(counts), counts.max()), np.int64)
        padded[np.arange(counts.max()) < counts[:, None]] = lengths
        if self.patcher_args.log_time:
            self.log["patch"] += time.perf_counter() - started
            self.log["tokens"] += int(lengths.sum())
        return torch.from_numpy(padded).to(tokens.device), scores

    def _scores(
        self, tokens: Tensor, offsets: Any, preds: Tensor | None, entropies: Tensor | None
    ) -> Tensor:
        if entropies is not None:
            scores = torch.as_tensor(entropies).detach().float()
        elif preds is not None:
            scores = entropy(preds.detach())
        elif self.entropy_model is not None:
            flat = score(self.entropy_model, tokens.cpu().numpy().reshape(-1), offsets)
            scores = torch.from_numpy(flat).view(tokens.shape).to(tokens.device)
        else:
            raise bad_argument("Entropy patching needs entropies, preds, or realtime_patching.")
        if scores.shape != tokens.shape:
            cause = (
                f"The entropies have shape {tuple(scores.shape)}, the tokens {tuple(tokens.shape)}."
            )
            raise bad_argument(cause, "Stored entropies fit only plain bytes with BOS and EOS.")
        return scores
