"""`prepare_chat`: from arguments to a recipe, which is then run."""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any, Unpack

import msgspec

from tokenproof.base.arguments import bad_argument, idle_flag, require_choice
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.storage.paths import AnyPath, as_path
from tokenproof.inputs.input import Inputs
from tokenproof.inputs.keywords import RecordKeywords, read_settings
from tokenproof.inputs.options import names_in, one_or_several
from tokenproof.jobs.workers.executor import Executor, JobKeywords
from tokenproof.jobs.workers.pool import can_fork
from tokenproof.prepare.chat.packability import require_packable
from tokenproof.prepare.chat.settings import ChatSettings, parsed_options
from tokenproof.prepare.tokens.settings import splits_for
from tokenproof.tokenizer.choice import loading_ahead
from tokenproof.tokenizer.opening import given_tokenizer
from tokenproof.tokenizer.sandbox import Refused, Template


class ChatKeywords(RecordKeywords, JobKeywords):
    pass


@hints_name_keywords
def prepare_chat(
    inputs: Inputs,
    output: StrPath,
    tokenizer: Any,
    *,
    layout: str = "bin",
    template: StrPath | None = None,
    template_option: Mapping[str, Any] | Iterable[str] | None = None,
    turns: str = "all",
    max_length: int | None = None,
    too_long: str = "fail",
    pack: bool = False,
    prompt_field: str | Sequence[str] | None = None,
    reply_field: str | None = None,
    system_field: str | None = None,
    reasoning_field: str | None = None,
    ignore_field: str | Sequence[str] | None = None,
    val: float | None = None,
    val_input: Inputs | None = None,
    eot: str | int | None = None,
    special_tokens: str | None = None,
    prove: str = "sample",
    **keywords: Unpack[ChatKeywords],
) -> Report:
    """Turn conversations into ids and a mask of what is trained, in the folder `output`.

    Each reply is trained after exactly the ids that a server would send for it, as the model's own
    chat template gives them. `inputs` and `tokenizer` are as for `prepare_tokens`, and the keywords
    are the flags of `tokenproof prepare chat`. `template_option` may be a dict.

    Raises `tokenproof.Error` if the job cannot be done. Calling it again goes on where it broke.
    """
    started = time.perf_counter()
    running, place = Executor.of(keywords), as_path(output)
    require_choice("--prove", prove, ("sample", "all"))
    splits = splits_for(val, val_input)
    settings = ChatSettings(
        **read_settings(keywords),
        layout=layout,
        template_option=parsed_options(template_option),
        turns=turns,
        max_length=max_length,
        too_long=too_long,
        pack=bool(pack),
        prompt_field=one_or_several(prompt_field),
        reasoning_field=msgspec.UNSET if reasoning_field is None else reasoning_field,
        system_field=system_field,
        ignore_field=sorted(names_in(ignore_field), key=str) or None,
        reply_field=reply_field,
        val=val or None,
        special_tokens=special_tokens or "text",
    )
    if (file := given_tokenizer(tokenizer)) is None:
        raise bad_argument("Chat data needs the model's tokenizer, not bytes.")
    if settings.pack:
        require_packable(file)
    is_shared = not running.uses_ray and prove == "sample" and can_fork()
    with loading_ahead(file, parse_special=True, with_fast_engine=is_shared):
        # These import NumPy and Jinja, which is worth doing while the tokenizer loads.
        from tokenproof.jobs.run import find_inputs, run
        from tokenproof.prepare.chat.chat_format import ChatFormat, with_model_settings
        from tokenproof.prepare.chat.recipe import ChatRecipe

        settings = with_model_settings(settings, file, template, eot)
        names = template_variables(settings, Where(str(template or file.name)))
        idle = list(idle_flags(settings, names))
        if "strftime_now" in names:
            settings = with_date(settings, place, keywords.get("overwrite", False))
        chat = ChatFormat(file, settings)
        recipe = ChatRecipe(chat, splits, prove, refuses_markers=special_tokens is None)
        found = find_inputs(
            place, settings, keywords, inputs, val_input, recipe.owns, has_val_input=True
        )
    with running:
        report = run(recipe, found, place, running, keywords, started)
    report.findings += idle
    return report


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
    from tokenproof.jobs.run import earlier_settings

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
