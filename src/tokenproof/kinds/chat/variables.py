"""The variables that a chat template reads, and what they mean for the job's settings."""

from collections.abc import Iterable
from datetime import date

import msgspec

from tokenproof.core.arguments import idle_flag
from tokenproof.core.findings import Error, Finding, Where
from tokenproof.core.hints import Hint
from tokenproof.jobs.run import earlier_settings
from tokenproof.kinds.chat.settings import ChatSettings
from tokenproof.storage.paths import AnyPath
from tokenproof.tokenizer.sandbox import Refused, Template


def template_variables(settings: ChatSettings, where: Where) -> set[str]:
    """The names that the templates read. Raises unless they can be used."""
    if not settings.template.strip():
        hint = Hint("Pass {--template} with a file that holds one, such as a chat_template.jinja.")
        raise Error("template-missing", "There is no chat template here.", where, hint)
    if not settings.eot:
        hint = Hint("Pass {--eot} with the token that ends a reply.")
        raise Error("no-end-token", "The tokenizer declares no stop token.", where, hint)
    try:
        return Template(settings.template).names | Template(settings.tool_template or "").names
    except Refused as refusal:
        cause = f"The chat template is not valid Jinja ({refusal})."
        raise Error("template-broken", cause, where, "Mend the template.") from None


def with_date(settings: ChatSettings, output: AnyPath, overwrite: bool) -> ChatSettings:
    """A job that is resumed on another day, or on another machine, must print the same date."""
    earlier = earlier_settings(output, also_finished=not overwrite).get("template_option")
    kept = earlier.get("date") if isinstance(earlier, dict) else None
    options = {"date": kept or date.today().isoformat(), **settings.template_option}
    return msgspec.structs.replace(settings, template_option=dict(sorted(options.items())))


def idle_flags(settings: ChatSettings, names: set[str]) -> Iterable[Finding]:
    for name in settings.template_option:
        if name not in names and not (name == "date" and "strftime_now" in names):
            yield idle_flag("--template-option", f"the template does not read {name}")
    if settings.too_long != "fail" and settings.max_length is None:
        yield idle_flag("--too-long", Hint("there is no {--max-length}"))
