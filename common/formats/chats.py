"""From a table's cells to the messages of a chat. A ValueError says why a row is none."""

import json
from typing import Any

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")


def chat_of(row: dict[str, Any]) -> list[Message]:
    """A prompt or a completion is a text or a list of messages. Alpaca's `input` follows its instruction."""

    def turns(role: str, cell: Any, more: str | None = None) -> list[Message]:
        if isinstance(cell, list):
            return as_messages(cell)
        return [{"role": role, "content": "\n\n".join(filter(None, [as_text(cell).strip(), more]))}]

    if "messages" in row:
        chat = as_messages(row["messages"])
    else:
        chat = turns("assistant", row["completion"]) if "completion" in row else []
        # In tables of preferences, a completion is often the whole chat.
        if not chat or chat[0]["role"] not in ("system", "user"):
            asked = turns("user", row["prompt"], row["context"])
            chat = [each | {"weight": 0} if is_trained(each) else each for each in asked] + chat
    return turns("system", row["system"]) + chat if row["system"] and chat[0]["role"] != "system" else chat


def as_messages(cell: Any) -> list[Message]:
    """From OpenAI's or ShareGPT's form. Raises a ValueError that says what is wrong."""
    if not (isinstance(given := parsed(cell), list) and given and all(isinstance(m, dict) for m in given)):
        raise ValueError("the messages are no list of objects with `role` and `content`")
    messages = []
    for each in given:
        # Parquet gives every message the keys that any has.
        message = {key: value for key, value in each.items() if value is not None}
        role = str(message.pop("from", message.get("role"))).lower()
        if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
            raise ValueError(f"the role {role!r:.30} is none of {', '.join([*_KNOWN_ROLES, *_ROLES])}")
        content = message.pop("value", message.get("content"))
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "".join(as_text(part["text"]) for part in content)
        content = as_text(content)
        if role in ("user", "assistant") and not (content.strip() or message.get("tool_calls")):
            raise ValueError(f"{'a question' if role == 'user' else 'an answer'} is empty")
        messages.append(message | {"role": role, "content": content})
    return messages


def is_trained(message: Message) -> bool:
    """A `weight` of 0 marks an answer that is only context, as in OpenAI's files."""
    return message["role"] == "assistant" and message.get("weight") != 0


def parsed(cell: Any) -> Any:
    """CSV holds a list as JSON."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise ValueError("the messages or tools are not valid JSON. From pandas, save with to_json") from None


def as_text(cell: Any) -> str:
    if isinstance(cell, list | dict | bytes):
        raise ValueError("a text is not a string")
    return "" if cell is None else str(cell)
