"""Normalizes tools and tool calls to OpenAI's form, which is what servers give a template."""

from typing import Any

from tokenproof.prepare.chat.conversation import Json, Message, bad_conversation
from tokenproof.prepare.chat.shapes.fields import FieldAccount, Fields
from tokenproof.prepare.chat.shapes.values import as_list, as_object, is_absent

_ARGUMENTS = ("arguments", "input", "args", "parameters")
_SCHEMAS = ("parameters", "input_schema", "parametersJsonSchema", "inputSchema")
_GEMINI_LISTS = ("functionDeclarations", "function_declarations")


def read_tools(value: Any) -> list[Json]:
    tools: list[Json] = []
    for given in as_list(value, "The list of tools"):
        entry = as_object(given, "A tool")
        declared = next((entry[key] for key in _GEMINI_LISTS if entry.get(key)), [entry])
        tools += map(_tool, as_list(declared, "The list of tools"))
    return tools


def add_call(fields: Fields, message: Message, account: FieldAccount, where: str) -> None:
    """Add a tool call to `message`. Its `fields` may be bare or wrapped in `function`."""
    what = f"A tool call of {where}"
    fields.take("type")
    call = {} if (call_id := fields.take("id", "toolUseId")) is None else {"id": call_id}
    if "function" in fields:
        fields |= account.open(as_object(fields.pop("function"), what), what)
    name = _name_of(fields, what)
    # Given as a string, most templates would quote the arguments a second time.
    arguments = as_object(fields.take(*_ARGUMENTS) or {}, f"The arguments in {where}")
    function = {"name": name, "arguments": arguments}
    message.calls.append({**call, "type": "function", "function": function})
    account.close_part(fields, message, where)


def _tool(given: Any) -> Json:
    """The keys are in the order of vLLM and llama.cpp. Both leave the schema as it is."""
    entry = as_object(given, "A tool")
    function = as_object(entry.get("function") or entry.get("toolSpec") or entry, "A tool")
    fields = Fields({key: value for key, value in function.items() if value is not None})
    for key in ("type", "id", "cache_control"):
        fields.take(key)
    first = {
        "name": _name_of(fields, "A tool"),
        "description": fields.take("description"),
        "parameters": fields.take(*_SCHEMAS),
    }
    if type(first["parameters"]) is dict and [*first["parameters"]] == ["json"]:  # Bedrock's.
        first["parameters"] = first["parameters"]["json"]
    ordered = {key: value for key, value in first.items() if value is not None}
    if type(schema := ordered.get("parameters")) is str and schema.startswith("{"):
        ordered["parameters"] = as_object(schema, "The parameters of a tool")
    return {"type": "function", "function": ordered | fields}


def _name_of(fields: Fields, what: str) -> str:
    name = fields.take("name")
    if type(name) is not str or is_absent(name):
        raise bad_conversation(f"{what} has no name.")
    return name
