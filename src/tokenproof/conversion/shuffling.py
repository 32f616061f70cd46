"""From the arguments of a shuffle to its mixture, and the figures of what it has drawn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenproof.base.arguments import bad_argument, require_integer
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import listing
from tokenproof.conversion.lineage import DrawnEpochs, Lineage, Share, ShuffleSettings
from tokenproof.conversion.order import Feed, Mixture
from tokenproof.conversion.parts import Part
from tokenproof.loader.order import PERIOD
from tokenproof.loader.plan import MOST_TOKENS, Plan, is_number

_MOST_EPOCHS = 100_000


def shuffle_settings(
    plan: Plan, is_weighted: bool, shuffle: bool, seed: int | None, tokens: Any
) -> ShuffleSettings | None:
    """None if the documents keep their order."""
    if not (shuffle or is_weighted or tokens is not None or not plan.is_endless):
        if seed is not None:
            raise bad_argument(Hint("{--seed} is for {--shuffle}."), "Give both, or neither.")
        return None
    if tokens is not None and not plan.is_endless:
        raise bad_argument(Hint("A plan says itself how many {--tokens} it has."), "Leave it out.")
    if tokens is not None and not (is_number(tokens) and 1 <= tokens <= MOST_TOKENS):
        raise bad_argument(Hint("{--tokens} must be a number from 1 to 1e16."))
    weights = np.zeros((len(plan.phases), len(plan.datasets)))
    for row, phase in zip(weights, plan.phases, strict=True):
        row[list(phase.datasets)] = np.array(phase.slots) / PERIOD
    lengths = [phase.samples * phase.seq_len for phase in plan.phases if phase.samples]
    return ShuffleSettings(
        seed=require_integer("--seed", seed or 0, 0),
        feeds=list(map(len, plan.datasets)),
        weights=weights.tolist(),
        tokens=lengths if tokens is None else [round(tokens)],
    )


def mixture_of(settings: ShuffleSettings, parts: list[Part], datasets: Sequence[str]) -> Mixture:
    """Of the first split. `datasets` has the names of all, in the order of `settings.feeds`."""
    first, remaining, feeds = parts[0].split.name, iter(datasets), []
    for size in settings.feeds:
        names = [next(remaining) for _ in range(size)]
        own = {
            number: part
            for number, part in enumerate(parts)
            if part.split.name == first and part.split.dataset in names
        }
        feeds.append(Feed(own, settings.seed))
        if not feeds[-1].tokens:
            cause = f"It has no token in its {first} split."
            raise Error("no-documents", cause, Where(listing(names)), "Leave it out.")
    weights, sizes = np.array(settings.weights), np.array([feed.tokens for feed in feeds])
    # By default it ends as soon as one feed has been read whole, as an epoch of the loader does.
    tokens = np.array(settings.tokens or [(sizes / weights[0]).min()], float)
    phases = weights * tokens[:, None]
    if (phases.sum(axis=0) > _MOST_EPOCHS * sizes).any():
        cause = f"That would repeat a dataset more than {_MOST_EPOCHS:,} times."
        raise bad_argument(cause, "Ask for fewer tokens.")
    return Mixture(feeds, phases)


def record_draws(mixture: Mixture, lineage: Lineage) -> None:
    """Note in the lineage how much was taken of each part and of each feed."""
    total = sum(int(cuts[-1, 2]) for cuts in mixture.cuts)
    if not total:
        hint = "Ask for at least as many tokens as a document has."
        raise Error("no-documents", "No whole document fits into so few tokens.", hint=hint)
    lineage.mixture = []
    for feed, cuts in zip(mixture.feeds, mixture.cuts, strict=True):
        epoch, key, tokens = cuts[-1].tolist()
        for number in feed.parts:
            lineage.parts[number].drawn = DrawnEpochs(feed.seed, epoch, key)
        name = " + ".join(lineage.parts[number].dataset for number in feed.parts)
        lineage.mixture.append(Share(name, tokens, tokens / total, tokens / feed.tokens))
