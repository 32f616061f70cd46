"""`prepare_chat`: from arguments to a recipe, which is then run."""

import time
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any

import msgspec

from tokenproof.core.arguments import bad_argument, idle_flag, require_choice
from tokenproof.core.files import StrPath
from tokenproof.core.keywords import hints_name_keywords
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.encoders.choice import loading_fast_engine
from tokenproof.encoders.opening import given_tokenizer
from tokenproof.encoders.sandbox import Refused, Template
from tokenproof.jobs.run import earlier_settings, find_inputs, run
from tokenproof.recipes.chat.chat_format import ChatFormat, parsed_options, with_model_settings
from tokenproof.recipes.chat.recipe import ChatRecipe
from tokenproof.recipes.chat.settings import ChatSettings
from tokenproof.recipes.tokens.settings import splits_for
from tokenproof.records.input import Inputs
from tokenproof.storage.paths import AnyPath, as_path
from tokenproof.workers.executor import Executor
from tokenproof.workers.pool import can_fork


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
    prompt_field: str | None = None,
    reply_field: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    val: float | None = None,
    val_input: Inputs | None = None,
    eot: str | int | None = None,
    special_tokens: str = "text",
    prove: str = "sample",
    on_error: str = "fail",
    workers: int | None = None,
    executor: str = "local",
    shard: str | tuple[int, int] | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Turn conversations into ids and a mask of what is trained, in the folder `output`.

    Each reply is trained after exactly the ids that a server would send for it, as the model's own
    chat template gives them. `inputs` and `tokenizer` are as for `prepare_tokens`, and the keywords
    are the flags of `tokenproof prepare chat`. `template_option` may be a dict.

    Raises `tokenproof.Error` if the job cannot be done. Calling it again goes on where it broke.
    """
    started = time.perf_counter()
    running, place = Executor(executor, workers, shard), as_path(output)
    require_choice("--prove", prove, ("sample", "all"))
    splits = splits_for(val, val_input)
    settings = ChatSettings(
        layout=layout,
        template_option=parsed_options(template_option),
        turns=turns,
        max_length=max_length,
        too_long=too_long,
        pack=bool(pack),
        prompt_field=prompt_field,
        reply_field=reply_field,
        input_format=input_format,
        encoding=encoding,
        limit=limit,
        val=val or None,
        special_tokens=special_tokens,
        on_error=on_error,
    )
    if (file := given_tokenizer(tokenizer)) is None:
        raise bad_argument("Chat data needs the model's tokenizer, not bytes.")
    is_shared = executor == "local" and prove == "sample" and can_fork()
    with loading_fast_engine(file if is_shared else None, parse_special=True):
        settings = with_model_settings(settings, file, template, eot)
        names = _variables(settings, Where(str(template or file.name)))
        idle = list(_idle_flags(settings, names))
        if "strftime_now" in names:
            settings = _with_date(settings, place, overwrite)
        recipe = ChatRecipe(ChatFormat(file, settings), splits, prove)
        found = find_inputs(place, inputs, val_input, recipe.owns)
    with running:
        report = run(recipe, found, place, running, overwrite, progress)
    report.findings += idle
    report.stats["seconds"] = time.perf_counter() - started
    return report


def _variables(settings: ChatSettings, where: Where) -> set[str]:
    """The names that the templates read. Raises unless they can be used."""
    if not settings.template.strip():
        hint = "Pass --template with a file that holds one, such as a chat_template.jinja."
        raise Error("template-missing", "There is no chat template here.", where, hint)
    if not settings.eot:
        hint = "Pass --eot with the token that ends a reply."
        raise Error("no-end-token", "The tokenizer declares no stop token.", where, hint)
    try:
        return Template(settings.template).names | Template(settings.tool_template or "").names
    except Refused as refusal:
        cause = f"The chat template is not valid Jinja ({refusal})."
        raise Error("template-broken", cause, where, "Mend the template.") from None


def _with_date(settings: ChatSettings, output: AnyPath, overwrite: bool) -> ChatSettings:
    """A job that is resumed on another day, or on another machine, must print the same date."""
    earlier = earlier_settings(output, also_finished=not overwrite).get("template_option")
    kept = earlier.get("date") if isinstance(earlier, dict) else None
    options = {"date": kept or date.today().isoformat(), **settings.template_option}
    return msgspec.structs.replace(settings, template_option=dict(sorted(options.items())))


def _idle_flags(settings: ChatSettings, names: set[str]) -> Iterable[Finding]:
    for name in settings.template_option:
        if name not in names and not (name == "date" and "strftime_now" in names):
            yield idle_flag("--template-option", f"the template does not read {name}")
    if settings.too_long != "fail" and settings.max_length is None:
        yield idle_flag("--too-long", "there is no --max-length")
