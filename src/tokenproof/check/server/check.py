"""`check_server`: from arguments to its five parts, and their report."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenproof.base.arguments import bad_argument, named_checks, require_integer
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Finding, Severity, is_ok
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.wording import listing
from tokenproof.check.model.original import Original
from tokenproof.check.server import probabilities
from tokenproof.check.server.cases import Replayed, Rule, ServerCase, rule_and_cases
from tokenproof.check.server.client import Client, RequestRefused
from tokenproof.check.server.greedy import Follower
from tokenproof.check.server.precision import LIMITS, logit_margin, precision_named
from tokenproof.check.server.prompts import PromptCheck
from tokenproof.check.server.replies import ReplyCheck
from tokenproof.check.server.report import ServerFigures
from tokenproof.check.server.servers.openai import Server
from tokenproof.check.server.servers.opening import find_model, open_server
from tokenproof.check.server.settings import default_findings, window_findings
from tokenproof.check.server.stops import check_stops
from tokenproof.inputs.input import Inputs
from tokenproof.tokenizer.gguf_settings import compare_settings
from tokenproof.tokenizer.opening import find_tokenizer
from tokenproof.tokenizer.pretrained import position_limit
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

CHECKS = ("prompt", "stop", "settings", "probabilities", "replies")
# A server that does not name its precision most often has this one.
_USUAL_PRECISION = "bf16"
_FEWEST_ANSWERED = 3
_ONLY = Hint("Name the other checks with {--only}.")


@hints_name_keywords
def check_server(
    url: str,
    against: StrPath,
    *,
    data: Inputs | None = None,
    model: str | None = None,
    limit: int = 16,
    only: str | Iterable[str] | None = None,
    precision: str | None = None,
    tolerance: float | None = None,
    api_key_env: str | None = None,
    trust_remote_code: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Check that the server at `url` serves the model `against` as it was trained.

    It replays built-in probes and the first `limit` conversations of `data`, which is a chat folder
    or an input of `prepare_chat`. It compares the prompts, the stop tokens, the settings, the
    next-token probabilities and the replies; `only` chooses among those.

    A server that cannot be asked raises `tokenproof.Error`, and so is never taken for a pass.
    """
    wanted = _checks_named(only)
    require_integer("--limit", limit, 1)
    precision = precision and precision_named(precision)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise bad_argument(Hint("{--tolerance} must be zero or more."))
    ask = Client(url, api_key_env)
    card = find_model(ask, model)
    findings: list[Finding] = []
    file = find_tokenizer(against)
    rule, replayed = rule_and_cases(file, data, limit, findings)
    original = None
    if wanted.keys() & {"probabilities", "replies"}:
        original = probabilities.load_original(against, trust_remote_code)
        findings += original.findings

    server = open_server(ask, card, rule)
    figures = ServerFigures(
        server=server.kind,
        served_model=ask.without_key(server.model),
        model=str(against),
        commit=file.commit,
        probes=len(replayed.probes),
        conversations=len(replayed.conversations + replayed.longest),
    )
    run = _ServerCheck(server, rule, replayed, file, figures, findings, precision, tolerance)
    parts: dict[str, Callable[[], Iterator[float]]] = {
        "prompt": run.prompts,
        "stop": run.stops,
        "settings": run.settings,
        "probabilities": lambda: run.probabilities(original),
        "replies": lambda: run.replies(original),
    }
    for number, name in enumerate(wanted):
        if name == "replies" and only is None and run.explains_wrong_replies:
            continue
        for fraction in run.attempt(name, parts[name], is_needed=only is not None):
            if progress:
                progress(Progress((number + fraction) / len(wanted), run.requests_done))
    return Report(list(map(ask.without_key, findings)), figures)


def _checks_named(only: str | Iterable[str] | None) -> dict[str, None]:
    names = CHECKS if only is None else named_checks(only, CHECKS)
    return dict.fromkeys(name for name in CHECKS if name in names)


class _Untold(Exception):
    """The server does not tell what a part of the check needs. The text says why."""


@dataclass
class _ServerCheck:
    """Each part adds its findings and figures, and yields the fraction of it that is done."""

    server: Server
    rule: Rule
    replayed: Replayed
    model: TokenizerFile
    figures: ServerFigures
    findings: list[Finding]
    precision: str | None
    tolerance: float | None
    requests_done: int = 0
    # The conversations whose prompts the server builds otherwise.
    _misread: set[str] = field(default_factory=set)

    @property
    def explains_wrong_replies(self) -> bool:
        faults = {finding.code for finding in self.findings if finding.severity == "fault"}
        return bool(faults & {"prompt-differs", "stop-differs", "outputs-differ"})

    def attempt(
        self, name: str, part: Callable[[], Iterator[float]], is_needed: bool
    ) -> Iterator[float]:
        """A part that cannot run is a fault. If it is all that was asked for, it is an error."""
        try:
            for fraction in part():
                self.requests_done += 1
                yield fraction
        except (_Untold, RequestRefused) as reason:
            is_refusal = isinstance(reason, RequestRefused)
            why = f"it answers with {reason}" if is_refusal else reason
            message = f"The server's {name} could not be checked: {why}."
            has_failed = isinstance(reason, RequestRefused) and not reason.lacks_feature
            if is_needed or has_failed or name == "prompt":
                raise Error("not-checked", message, self.server.where, _ONLY) from None
            self._add("not-checked", "fault", message, _ONLY)
        else:
            self.figures.checked.append(name)
        yield 1

    def prompts(self) -> Iterator[float]:
        check, failed = PromptCheck(self.server, self.rule), []
        cases = self._cases + self.replayed.longest
        for number, case in enumerate(cases):
            if differences := check.differences(case):
                failed.append((case, differences))
            yield number / len(cases)
        if check.compared is None and failed:
            raise RequestRefused(str(failed[0][1]["refusal"].actual))
        self._count("prompt", cases, {case.name for case in cases} - check.untold)
        self._misread = {case.name for case, _ in failed}
        self.figures.prompts_compared, self.figures.prompts_differing = check.compared, len(failed)
        self.findings += [*check.findings(failed), *check.typed_token_warning()]

    def stops(self) -> Iterator[float]:
        found = check_stops(self.server, self.rule, min(self._cases, key=lambda case: case.start))
        self.findings += found.findings
        self.figures.stop_tokens = found.at_stop_tokens
        self.figures.ordinary_tokens_tried = found.ordinary_tried
        if not found.ordinary_tried:
            raise _Untold("it cannot be made to write a chosen token")
        for token in [t for t, outcome in found.at_stop_tokens.items() if outcome is None][:1]:
            message = f"The server does not say that it stops at {token}, and cannot be made to."
            self._add("not-checked", "warning", message, self.server.stop_hint)
        yield 1

    def settings(self) -> Iterator[float]:
        server, served, figures = self.server, self.server.served, self.figures
        config = self.model.settings("config.json")
        told = compare_settings(served.header, config)[0]
        figures.settings, faults = compare_settings({**served.file_header, **served.header}, config)
        figures.settings_from_file = [name for name in figures.settings if name not in told]
        self.findings += [each.finding(server.where, server.setting_hint) for each in faults]
        if served.window:
            figures.settings.append("the context in use")
            trained = position_limit(config) or served.window
            longest = self.replayed.most_tokens
            self.findings += window_findings(server, served.window, trained, longest)
        if served.defaults:
            figures.settings.append("the defaults for decoding")
            replies = (len(case.ids) - case.start for case in self.replayed.conversations)
            self.findings += default_findings(server, self._generation, max(replies, default=0))
        if server.unread_settings and not is_ok(self.findings):
            return  # The run fails already, and an error would hide why.
        if server.unread_settings or not figures.settings:
            raise _Untold(server.unread_settings or "it tells none")
        yield 1

    def probabilities(self, original: Original | None) -> Iterator[float]:
        assert original
        server, figures, limit = self.server, self.figures, self._limit
        replies = {}
        for number, case in enumerate(self._cases):
            has_room = self._has_room(case, probabilities.POSITIONS_IN_A_REPLY)
            if has_room and (positions := probabilities.compare_reply(server, original, case)):
                replies[case.name] = positions
            yield number / len(self._cases)
        self._count("probabilities", self._cases, set(replies))
        every = [position for positions in replies.values() for position in positions]
        overall = probabilities.reply_figures("", every, limit)
        figures.positions, figures.kl_divergence = len(every), overall.kl_divergence
        figures.top1_agreement = overall.top1_agreement
        figures.replies = [probabilities.reply_figures(*each, limit) for each in replies.items()]
        explainer = figures.precision if self.tolerance is None else "the tolerance"
        self.findings += probabilities.divergence_faults(
            server, self.rule, replies, limit, str(explainer)
        )

    def replies(self, original: Original | None) -> Iterator[float]:
        assert original
        if not self.rule.token_bytes:
            raise _Untold("the tokenizer does not tell the text of a single token")
        penalty = self._generation.get("repetition_penalty")
        penalty = max(1.0, penalty) if isinstance(penalty, int | float) else 1.0
        follower = Follower(original, self.rule, logit_margin(self._limit), penalty)
        check, cases, judged = ReplyCheck(self.server, follower), self._cases_to_answer(), set()
        for number, case in enumerate(cases):
            if check.compare(case, also_whole=number == 0):
                judged.add(case.name)
            yield number / len(cases)
        self.findings += check.findings()
        self._count("replies", cases, judged)

    @property
    def _cases(self) -> list[ServerCase]:
        return self.replayed.probes + self.replayed.conversations

    @cached_property
    def _generation(self) -> dict[str, Any]:
        return self.model.settings("generation_config.json")

    @cached_property
    def _limit(self) -> float:
        precision = self.precision or self.server.served.precision or _USUAL_PRECISION
        limit = LIMITS[precision] if self.tolerance is None else self.tolerance
        self.figures.precision, self.figures.tolerance = precision, limit
        return limit

    def _has_room(self, case: ServerCase, tokens: int) -> bool:
        room = min(probabilities.LONGEST_PROMPT, self.server.served.window or math.inf)
        return case.start + tokens < room

    def _cases_to_answer(self) -> list[ServerCase]:
        """Generating is slow, so it is done for a few. Calls and reasoning come first."""
        own = self.replayed.conversations
        cases = [self.rule.up_to_first_call(case) for case in own or self.replayed.probes]
        cases = [c for c in cases if c.name not in self._misread and self._has_room(c, 2)]
        cases.sort(key=lambda c: (not c.has_call, not c.has_reasoning, c.start - len(c.ids)))
        return cases[: max(_FEWEST_ANSWERED, len(own) // 4)]

    def _count(self, part: str, cases: list[ServerCase], compared: set[str]) -> None:
        """Agreement on a few conversations says little of the others."""
        if not compared:
            raise _Untold("it does not tell enough")
        self.figures.compared[part] = len(compared)
        for is_probe in (True, False):
            names = [case.name for case in cases if case.is_probe == is_probe]
            missed = [name for name in names if name not in compared]
            are_most = 2 * len(missed) > len(names)
            if are_most or (missed and not is_probe):
                noun = "probes" if is_probe else "conversations"
                message = (
                    f"The server's {part} could not be checked for {len(missed)} of {len(names)} "
                    f"{noun} ({listing(missed, 3)}). They are too long, or it tells too little."
                )
                self._add("not-checked", "fault" if are_most else "warning", message, _ONLY)

    def _add(self, code: str, severity: Severity, message: str, hint: str) -> None:
        self.findings.append(Finding(code, severity, message, self.server.where, hint=hint))
