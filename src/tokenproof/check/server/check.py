"""`check_server`: from arguments to the four checks, and their report."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tokenproof.base.arguments import bad_argument, named_checks, require_integer
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Finding
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.wording import count
from tokenproof.check.model.original import Original
from tokenproof.check.server import probabilities
from tokenproof.check.server.cases import Rule, ServerCase, rule_and_cases
from tokenproof.check.server.client import Client, RequestRefused
from tokenproof.check.server.precision import LIMITS, precision_named
from tokenproof.check.server.prompts import PromptCheck
from tokenproof.check.server.report import ServerFigures
from tokenproof.check.server.servers.openai import Server
from tokenproof.check.server.servers.opening import find_model, open_server
from tokenproof.check.server.stops import check_stops
from tokenproof.inputs.input import Inputs
from tokenproof.tokenizer.gguf_settings import compare_settings
from tokenproof.tokenizer.opening import find_tokenizer
from tokenproof.tokenizer.pretrained import position_limit

CHECKS = ("prompt", "stop", "settings", "probabilities")
# A server that does not name its precision most often has this one.
_USUAL_PRECISION = "bf16"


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
    or an input of `prepare_chat`. It compares the prompts, the stop tokens, the settings and the
    next-token probabilities; `only` chooses among those.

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
    rule, cases = rule_and_cases(file, data, limit, findings)
    original = None
    if "probabilities" in wanted:
        original = probabilities.load_original(against, trust_remote_code)
        findings += original.findings

    server = open_server(ask, card, rule)
    probes = sum(case.is_probe for case in cases)
    figures = ServerFigures(
        server=server.kind,
        served_model=server.model,
        model=str(against),
        commit=file.commit,
        probes=probes,
        conversations=len(cases) - probes,
    )
    rounds = len(wanted.keys() & {"prompt", "probabilities"})
    run = _ServerCheck(server, rule, cases, figures, findings, progress, rounds * len(cases))
    checks: dict[str, Callable[[], bool]] = {
        "prompt": run.prompts,
        "stop": run.stops,
        "settings": lambda: run.settings(file.settings("config.json")),
        "probabilities": lambda: run.probabilities(original, precision, tolerance),
    }
    for name in wanted:
        run.attempt(name, checks[name], is_needed=only is not None or name == "prompt")
    return Report(findings, figures)


def _checks_named(only: str | Iterable[str] | None) -> dict[str, None]:
    names = CHECKS if only is None else named_checks(only, CHECKS)
    return dict.fromkeys(name for name in CHECKS if name in names)


@dataclass
class _ServerCheck:
    """Each check adds its findings and figures, and returns whether the server let it be made."""

    server: Server
    rule: Rule
    cases: list[ServerCase]
    figures: ServerFigures
    findings: list[Finding]
    progress: OnProgress | None
    steps: int
    steps_done: int = 0

    def attempt(self, name: str, check: Callable[[], bool], is_needed: bool) -> None:
        reason = "it does not tell enough"
        try:
            if check():
                self.figures.checked.append(name)
                return
        except RequestRefused as refusal:
            reason = f"it answers with {refusal}"
            is_needed |= not refusal.lacks_feature
        message = f"The server's {name} could not be checked: {reason}."
        hint = Hint("Name the other checks with {--only}.")
        if is_needed:
            raise Error("not-checked", message, self.server.where, hint)
        self.findings.append(Finding("not-checked", "warning", message, self.server.where))

    def prompts(self) -> bool:
        check = PromptCheck(self.server, self.rule)
        outcomes = [(case, check.differences(case)) for case in self._in_turn(self.cases)]
        failed = [(case, found) for case, found in outcomes if found]
        if check.compared is None:
            if failed:
                raise RequestRefused(str(failed[0][1]["refusal"].actual))
            return False
        self.figures.prompts_compared, self.figures.prompts_differing = check.compared, len(failed)
        self.findings += [*check.findings(failed), *check.typed_token_warning()]
        return True

    def stops(self) -> bool:
        found = check_stops(self.server, self.rule, min(self.cases, key=lambda case: case.start))
        self.findings += found.findings
        self.figures.stop_tokens = found.at_stop_tokens
        self.figures.ordinary_tokens_tried = found.ordinary_tried
        unknown = [token for token, outcome in found.at_stop_tokens.items() if outcome is None]
        if unknown and found.ordinary_tried:
            message = (
                f"The server does not say that it stops at {unknown[0]}, and cannot be made to."
            )
            hint = self.server.stop_hint
            self.findings.append(
                Finding("not-checked", "warning", message, self.server.where, hint=hint)
            )
        return found.ordinary_tried > 0

    def settings(self, config: dict[str, object]) -> bool:
        server, window = self.server, self.server.served.window
        compared, faults = compare_settings(server.served.header, config)
        self.findings += [each.finding(server.where, server.setting_hint) for each in faults]
        self.figures.settings = compared
        if window is None:
            return bool(compared)
        self.figures.settings.append("the context in use")
        self.findings += self._window_finding(window, position_limit(config) or window)
        return True

    def probabilities(
        self, original: Original | None, precision: str | None, tolerance: float | None
    ) -> bool:
        assert original
        server, figures = self.server, self.figures
        precision = precision or server.served.precision or _USUAL_PRECISION
        limit = LIMITS[precision] if tolerance is None else tolerance
        room = min(probabilities.LONGEST_PROMPT, server.served.window or math.inf)
        replies = {}
        for case in self._in_turn(self.cases):
            if case.start + probabilities.POSITIONS_IN_A_REPLY >= room:
                continue
            if positions := probabilities.compare_reply(server, original, case):
                replies[case.name] = positions
        if not replies:
            return False
        every = [position for positions in replies.values() for position in positions]
        overall = probabilities.reply_figures("", every, limit)
        figures.precision, figures.tolerance, figures.positions = precision, limit, len(every)
        figures.kl_divergence, figures.top1_agreement = (
            overall.kl_divergence,
            overall.top1_agreement,
        )
        figures.replies = [probabilities.reply_figures(*each, limit) for each in replies.items()]
        explainer = precision if tolerance is None else "the tolerance"
        self.findings += probabilities.divergence_faults(
            server, self.rule, replies, limit, explainer
        )
        return True

    def _window_finding(self, window: int, trained: int) -> Iterator[Finding]:
        where, hint = self.server.where, self.server.window_hint
        message = f"The server takes {count(window, 'token')}, and the model {trained:,}."
        longest = max((len(case.ids) for case in self.cases if not case.is_probe), default=0)
        if longest > window:
            message += f" One of your conversations has {longest:,}."
            yield Finding("setting-differs", "fault", message, where, hint=hint)
        elif window < trained and self.server.cuts_history:
            message += " It drops the oldest messages of a longer conversation, with no error."
            yield Finding("context-shorter", "warning", message, where, hint=hint)
        elif window < trained:
            yield Finding("context-shorter", "note", message, where, hint=hint)

    def _in_turn(self, cases: list[ServerCase]) -> Iterator[ServerCase]:
        for case in cases:
            yield case
            self.steps_done += 1
            if self.progress:
                self.progress(Progress(self.steps_done / self.steps, self.steps_done))
