"""The conversations to replay, and the ids that the chat rule gives for them."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import as_path
from tokenproof.dataset.dataset import Dataset
from tokenproof.dataset.opening import find_dataset
from tokenproof.dataset.sources import locate
from tokenproof.inputs import ambiguities
from tokenproof.inputs.batch import BadRecord
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.discovery import Discovery
from tokenproof.inputs.folders import every_file
from tokenproof.inputs.input import Input, Inputs
from tokenproof.inputs.options import RecordOptions
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.manifest import FILENAME, checked, is_manifest
from tokenproof.prepare.chat.chat_format import ChatFormat, with_model_settings
from tokenproof.prepare.chat.conversation import Conversation, Json, Message
from tokenproof.prepare.chat.encode import ChatEncoder, accepted
from tokenproof.prepare.chat.prepare import template_variables
from tokenproof.prepare.chat.probes import PROBES
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.chat.shapes.record import ConversationReader
from tokenproof.tokenizer.spelling import token_bytes
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

_API_KEYS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id"}
_PREPARE_FIRST = Hint("Prepare it with `prepare chat`, and pass that folder as {--data}.")


@dataclass(frozen=True)
class ServerCase:
    """`record` is in the form of OpenAI's requests, and its last message is the reply."""

    name: str
    record: Json
    # The prompt and the reply, with its stop token. The reply begins at `start`.
    ids: list[int]
    start: int
    is_probe: bool = True
    # For a probe of something that the user's conversations do not have, such as tools.
    is_unused: bool = False

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.start]

    @property
    def request(self) -> Json:
        messages = []
        for message in self.record["messages"][:-1]:
            # Ollama reads only the one name, and llama-server only the other.
            thought = message.get("reasoning_content")
            messages.append(message | {"reasoning": thought} if thought else message)
        return self.record | {"messages": messages}

    @property
    def has_call(self) -> bool:
        return "tool_calls" in self.record["messages"][-1]

    @property
    def has_reasoning(self) -> bool:
        return "reasoning_content" in self.record["messages"][-1]

    @property
    def features(self) -> set[str]:
        """What it has beyond plain turns, by the names of the probes."""
        messages = self.record["messages"]
        has = {
            "tools": "tools" in self.record,
            "reasoning": any("reasoning_content" in message for message in messages),
            "text parts": any(isinstance(message["content"], list) for message in messages),
        }
        return {name for name, is_there in has.items() if is_there}


@dataclass
class Replayed:
    probes: list[ServerCase]
    conversations: list[ServerCase] = field(default_factory=list)
    # A folder's longest conversation, unless it is among those. Only its prompt is compared.
    longest: list[ServerCase] = field(default_factory=list)
    # The most tokens in one of the user's conversations.
    most_tokens: int = 0


class Rule:
    """The chat rule, in the format that the model was trained with."""

    def __init__(self, file: TokenizerFile, trained: ChatSettings) -> None:
        template_variables(trained, Where(file.name))
        settings = ChatSettings(
            turns="last",
            # Servers parse special tokens in a message. One probe reports that.
            special_tokens="parse",
            on_error="skip",
            eot=trained.eot,
            template=trained.template,
            tool_template=trained.tool_template,
            template_tokens=trained.template_tokens,
            template_option={k: v for k, v in trained.template_option.items() if k != "date"},
        )
        self.format = ChatFormat(file, settings)
        self._encode = ChatEncoder(self.format, "plain")

    def case(self, name: str, record: Json) -> ServerCase:
        """Raises BadRecord."""
        [sequence] = accepted(self._encode([json.dumps(record)])[0]).sequences
        return ServerCase(name, record, sequence.ids.tolist(), sequence.replies[-1][0])

    def up_to_first_call(self, case: ServerCase) -> ServerCase:
        messages = case.record["messages"]
        for end, message in enumerate(messages, 1):
            if "tool_calls" in message:
                with suppress(BadRecord):
                    shorter = self.case(case.name, case.record | {"messages": messages[:end]})
                    return replace(shorter, is_probe=case.is_probe)
        return case

    def encode(self, text: str) -> list[int]:
        return self.format.tokenizer.encode(text)

    def decode(self, ids: list[int]) -> str:
        """An id that the tokenizer lacks gives no text."""
        return self.format.tokenizer.decode([n for n in ids if 0 <= n < self.tokenizer.size])

    def shown(self, ids: list[int]) -> dict[str, Any]:
        """As the value of a finding."""
        return {"text": self.decode(ids), "ids": ids, "tokens": [self.decode([n]) for n in ids]}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.format.tokenizer

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return token_bytes(self.tokenizer) or []

    @cached_property
    def ids_by_bytes(self) -> dict[bytes, int]:
        """For servers that name a token only by its bytes. Of equal ones, the last is meant."""
        return {spelt: number for number, spelt in enumerate(self.token_bytes)}


def rule_and_cases(
    model: TokenizerFile, data: Inputs | None, limit: int, findings: list[Finding]
) -> tuple[Rule, Replayed]:
    """The probes that the template takes, and the user's first conversations."""
    folder = _chat_folder(data)
    own = with_model_settings(ChatSettings(), model, None, None)
    if folder and folder.manifest:
        trained = checked(folder.path, folder.manifest.settings, ChatSettings)
        # The model's own tokenizer may have been changed when it was saved.
        with suppress(Error):
            model = folder.lazy_tokenizer.require().file or model
        own = trained if trained.template else own
    rule, cases = Rule(model, own), []
    for name, probe in PROBES.items():
        with suppress(BadRecord):  # The model knows no such conversation.
            cases.append(rule.case(name, _as_request(_reader(ChatSettings())(json.dumps(probe)))))
    replayed = Replayed(cases)
    if data is not None:
        _add_conversations(replayed, rule, data, folder, limit, findings)
    if not (cases or replayed.conversations):
        cause = "The model's template refuses every probe, so there is nothing to replay."
        hint = Hint("Pass {--data} with a chat folder that was prepared for this model.")
        raise Error("template-refused", cause, Where(model.name), hint)
    return rule, replayed


def _add_conversations(
    replayed: Replayed,
    rule: Rule,
    data: Inputs,
    folder: Dataset | None,
    limit: int,
    findings: list[Finding],
) -> None:
    own = replayed.conversations = list(islice(_users_cases(rule, data, folder), limit))
    replayed.most_tokens = max((len(case.ids) for case in own), default=0)
    if folder and not own:
        message = "The inputs of this folder are gone, so only the probes were replayed."
        hint = Hint("Restore them, or leave out {--data}.")
        findings.append(
            Finding("inputs-missing", "fault", message, Where(str(folder.path)), hint=hint)
        )
    if folder:
        split = folder.first_split()
        lengths = np.diff(split.ids.bounds(0, len(split)))
        if lengths.max() > replayed.most_tokens:
            replayed.most_tokens = int(lengths.max())
            [source] = split.sources([int(lengths.argmax())], lines=False)
            place = Where(os.path.basename(source.file or ""), record=source.record)
            if all(case.name != str(place) for case in own):
                replayed.longest = list(islice(_users_cases(rule, data, folder, place), 1))
    used = set().union(*(case.features for case in own + replayed.longest))
    for number, probe in enumerate(replayed.probes):
        replayed.probes[number] = replace(probe, is_unused=bool(own and probe.features - used))


def _chat_folder(data: Inputs | None) -> Dataset | None:
    if not isinstance(data, str | os.PathLike) or not is_manifest(as_path(data) / FILENAME):
        return None
    dataset = find_dataset(as_path(data))
    if not (dataset.folder and dataset.folder.has_mask):
        raise Error("not-a-dataset", "This folder holds no chat data.", Where(os.fspath(data)))
    return dataset


def _users_cases(
    rule: Rule, data: Inputs, folder: Dataset | None, only: Where | None = None
) -> Iterator[ServerCase]:
    settings, sources = ChatSettings(), []
    if folder and folder.folder and folder.manifest:
        settings = checked(folder.path, folder.manifest.settings, ChatSettings)
        for origin in folder.folder.origins:
            files = list(filter(None, locate(origin.inputs, folder.path)))
            sources += [(files, origin.options)] if files and origin.options else []
    else:
        discovery = Discovery()
        discovery.add(data, "train")
        sources.append((every_file(discovery).inputs, RecordOptions.of(settings)))
    read = _reader(settings)
    for files, options in sources:
        files = [file for file in files if only is None or file.base_name == only.file]
        for where, source in _records(files, options):
            if only not in (None, where):
                continue
            try:
                case = _without_unread_keys(rule, rule.case(str(where), _as_request(read(source))))
            except BadRecord as bad:
                if folder:  # `prepare` has dealt with it.
                    continue
                raise Error(bad.code, bad.cause, where, _PREPARE_FIRST) from None
            yield replace(case, is_probe=False)


def _without_unread_keys(rule: Rule, case: ServerCase) -> ServerCase:
    """A message's other fields may be private, and are sent only if they change the prompt."""
    for key in sorted(set().union(*case.record["messages"]) - _API_KEYS):
        messages = [{k: v for k, v in each.items() if k != key} for each in case.record["messages"]]
        with suppress(BadRecord):
            smaller = rule.case(case.name, case.record | {"messages": messages})
            case = smaller if smaller.ids == case.ids else case
    return case


def _records(files: list[Input], options: RecordOptions) -> Iterator[tuple[Where, str]]:
    reader = Reader(options, settled=ambiguities.ALL)
    reader.missing_flags = ("--on-error", "--include")
    for file in files:
        with Corpus([file], reader) as corpus:
            ledger = corpus.ledger()
            for chunk in corpus.read(ledger):
                for number, source in zip(chunk.own_records().tolist(), chunk.records, strict=True):
                    yield Where(file.base_name, record=number), source
            if len(files) == 1:
                ledger.require_documents()


class _AnyKey(frozenset[str]):
    def __contains__(self, _key: object) -> bool:
        return True


def _reader(settings: ChatSettings) -> ConversationReader:
    """It passes every key of a message on. The rule then judges them, as it knows the template."""
    roles = ("system", "developer", "user", "assistant", "tool")
    return ConversationReader(settings, keys_read=dict.fromkeys(roles, _AnyKey()))


def _as_request(conversation: Conversation) -> Json:
    """Up to the last reply that is trained."""
    last = max(n for n, message in enumerate(conversation.messages) if message.is_trained)
    record: Json = {"messages": list(map(_as_sent, conversation.messages[: last + 1]))}
    if conversation.tools:
        record["tools"] = conversation.tools
    if conversation.options:
        record["chat_template_kwargs"] = conversation.options
    return record


def _as_sent(message: Message) -> Json:
    sent = message.as_json()
    sent.pop("thinking", None)
    if len(message.texts) > 1:
        sent["content"] = [{"type": "text", "text": text} for text in message.texts]
    if message.calls:
        sent["tool_calls"] = list(map(_call_as_sent, message.calls))
    return sent


def _call_as_sent(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    # The API demands an id. Mistral's templates take only one of nine characters.
    return {"id": "call00000", **call, "function": call["function"] | {"arguments": arguments}}
