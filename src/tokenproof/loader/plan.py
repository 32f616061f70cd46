"""A plan: the phases of a run, each with its tokens, its length and its mixture."""

import math
import os
import reprlib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple, TypeGuard

import msgspec

from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import as_path, head_of, is_url
from tokenproof.base.wording import listing
from tokenproof.dataset.lists import real_name
from tokenproof.loader.order import SMALLEST_SHARE, slots_for

_MOST_BYTES, _MOST_PHASES = 1 << 20, 200
MOST_TOKENS, _MOST_SEQ_LEN = 10**16, 2**31 - 1
_PHASE_KEYS = ("tokens", "seq_len", "batch_size", "tokens_per_step", "data")


class Phase(NamedTuple):
    seq_len: int
    # Its datasets, as indexes into `Plan.datasets`, and each one's share of `order.PERIOD`.
    datasets: tuple[int, ...]
    slots: tuple[int, ...]
    # None for the one phase of a loader without a plan, which has no end.
    samples: int | None = None
    batch_size: int | None = None
    # Of all ranks together.
    tokens_per_step: int | None = None

    def has_mixture_of(self, other: "Phase") -> bool:
        """Whether length and mixture are equal. Two such phases in a row act as one."""
        return self[:3] == other[:3]


class Plan(NamedTuple):
    # In order of first mention. Each is one path, or several that are read as one.
    datasets: list[Sequence[StrPath]]
    phases: list[Phase]
    # Datasets are shuffled in units of this many tokens. Every phase's `seq_len` divides it.
    max_seq_len: int
    file: str | None = None

    @property
    def is_endless(self) -> bool:
        return self.phases[0].samples is None

    def mistake(self, phase: int | None, key: str, cause: str, hint: str | None = None) -> Error:
        """`phase` counts from 0."""
        place = key if phase is None else f"Phase {phase + 1}, {key}"
        return Error("bad-plan", f"{place}: {cause}", Where(self.file) if self.file else None, hint)

    @contextmanager
    def about_data(self, phase: int) -> Iterator[None]:
        """Names the phase in an error about one of its datasets."""
        try:
            yield
        except Error as error:
            message = Hint("Phase {}, data: {}", phase + 1, error.finding.message)
            error.finding = msgspec.structs.replace(error.finding, message=message)
            raise


def is_plan(given: object) -> bool:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given).lower().endswith(".toml")
    return isinstance(given, Mapping) and not isinstance(given.get("phase", 0), Real)


def read_plan(given: Any) -> Plan:
    """From a TOML file, or from the same as a dict."""
    file = None if isinstance(given, Mapping) else os.fspath(given)
    content = given if file is None else _read_toml(file)
    reader = _PlanReader(file)
    reader.require_known(None, content, ("phase", "max_seq_len"))
    entries = content.get("phase")
    if not (isinstance(entries, list | tuple) and 0 < len(entries) <= _MOST_PHASES):
        cause = f"there must be a list of 1 to {_MOST_PHASES} phases."
        raise reader.plan.mistake(None, "phase", cause, "Begin each with the line [[phase]].")
    phases = [reader.phase(number, entry) for number, entry in enumerate(entries)]
    longest = max(phase.seq_len for phase in phases)
    if "max_seq_len" in content:
        longest = reader.whole_number(None, content, "max_seq_len", _MOST_SEQ_LEN)
    for number, phase in enumerate(phases):
        if longest % phase.seq_len:
            cause = f"{phase.seq_len:,} does not divide max_seq_len, which is {longest:,}."
            common = math.lcm(*(each.seq_len for each in phases))
            hint = f"Choose lengths that divide each other, or set max_seq_len = {common}."
            raise reader.plan.mistake(number, "seq_len", cause, hint)
    return reader.plan._replace(phases=phases, max_seq_len=longest)


def are_weights(weights: Sequence[float]) -> bool:
    return all(0 < each < math.inf and each >= SMALLEST_SHARE * sum(weights) for each in weights)


def _read_toml(file: str) -> dict[str, Any]:
    with system_errors(path := as_path(file)):
        content = head_of(path, _MOST_BYTES + 1)
    try:
        if len(content) > _MOST_BYTES:
            raise ValueError("it is larger than 1 MB")
        return tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        hint = "Mend it, and save it as UTF-8. A path with a slash or a dot stands in quotes."
        raise Error("bad-plan", f"This is not valid TOML ({error}).", Where(file), hint) from None


class _PlanReader:
    def __init__(self, file: str | None) -> None:
        self.plan = Plan([], [], 0, file)
        self._places: dict[str, int] = {}

    def phase(self, number: int, entry: Any) -> Phase:
        if not isinstance(entry, Mapping):
            raise self.plan.mistake(number, "all", f"it must have the keys {listing(_PHASE_KEYS)}.")
        self.require_known(number, entry, _PHASE_KEYS)
        seq_len = self.whole_number(number, entry, "seq_len", _MOST_SEQ_LEN)
        tokens = self.whole_number(number, entry, "tokens", MOST_TOKENS)
        if tokens < seq_len:
            raise self.plan.mistake(number, "tokens", f"{tokens:,} do not fill one sample.")
        sizes = {
            key: self.whole_number(number, entry, key, _MOST_SEQ_LEN)
            for key in ("batch_size", "tokens_per_step")
            if key in entry
        }
        if len(sizes) > 1:
            cause = "it takes the place of batch_size."
            raise self.plan.mistake(number, "tokens_per_step", cause, "Give only one of them.")
        if sizes.get("tokens_per_step", 0) % seq_len:
            cause = f"it must be a multiple of seq_len, which is {seq_len:,}."
            raise self.plan.mistake(number, "tokens_per_step", cause)
        datasets, slots = self._mixture(number, entry.get("data"))
        return Phase(seq_len, datasets, slots, tokens // seq_len, **sizes)

    def require_known(
        self, phase: int | None, entry: Mapping[Any, Any], keys: Sequence[str]
    ) -> None:
        for key in entry:
            if key not in keys:
                hint = f"The keys here are {listing(keys)}."
                if key == "max_seq_len":
                    hint = "Move it above the first phase."
                raise self.plan.mistake(phase, str(key), "there is no such key.", hint)

    def whole_number(self, phase: int | None, entry: Mapping[str, Any], key: str, most: int) -> int:
        if key not in entry:
            raise self.plan.mistake(phase, key, "it is missing.")
        value = entry[key]
        if not (is_number(value) and 1 <= value <= most and value == int(value)):
            cause = f"it must be a whole number from 1 to {most:,}; got {_shown(value)}."
            raise self.plan.mistake(phase, key, cause, "Write a large one as 9e9.")
        return int(value)

    def _mixture(self, phase: int, data: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        data = {data: 1} if isinstance(data, str | os.PathLike) else data
        hint = 'Write it as { web = 0.8, "code.v2" = 0.2 }, and leave out what is not wanted.'
        if not (isinstance(data, Mapping) and data):
            raise self.plan.mistake(phase, "data", "it must give each dataset a weight.", hint)
        for name, weight in data.items():
            if not (isinstance(name, str | os.PathLike) and is_number(weight) and weight > 0):
                cause = f"the weight of {name!s} must be a number above 0; got {_shown(weight)}."
                raise self.plan.mistake(phase, "data", cause, hint)
        weights = [float(weight) for weight in data.values()]
        if not are_weights(weights):
            cause = f"each weight must be at least {SMALLEST_SHARE} of their sum."
            raise self.plan.mistake(phase, "data", cause, hint)
        places = tuple(map(self._place_of, data))
        if len(set(places)) < len(places):
            raise self.plan.mistake(phase, "data", "one dataset is named twice.")
        return places, slots_for(weights)

    def _place_of(self, name: StrPath) -> int:
        """The dataset's index. Two spellings of a path share one, or tokens would repeat."""
        path, file = os.path.expanduser(name), self.plan.file
        if file and not is_url(path):
            path = os.path.join(os.path.dirname(file), path)
            # Reports show the normalized path, unless a symlink makes that another file.
            short = os.path.normpath(path)
            if not is_url(path) and real_name(short) == real_name(path):
                path = short
        identity = real_name(path)
        if identity not in self._places:
            self._places[identity] = len(self.plan.datasets)
            self.plan.datasets.append([path])
        return self._places[identity]


def is_number(value: object) -> TypeGuard[float]:
    """Python's integers can be too large for a float, and even to be printed."""
    return isinstance(value, Real) and not isinstance(value, bool) and abs(value) < 1e300  # type: ignore[operator]


def _shown(value: object) -> str:
    return "a huge number" if type(value) is int and not is_number(value) else reprlib.repr(value)
