"""From a chat to tokens, and which of those are the assistant's, under any chat template.

Few templates mark the answers. So an answer is what the template adds to the prompt that generation would
give the model at that turn, up to the end token.
"""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.formats.chats import Message, is_trained
from common.runtime import InputError

PLAIN_TEMPLATE = (
    "{{ bos_token or eos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
"""It needs no new token, so it suits any pretrained model, also with its embeddings frozen."""
_ADVICE = "--chat-template plain uses another"
# Some templates write the date, and a run's rows must not depend on the day.
_DAY = {"%Y": "2025", "%m": "01", "%d": "01", "%b": "Jan", "%B": "January", "%A": "Wednesday"}
_FILTERS = "".join(f"|replace({code!r}, {text!r})" for code, text in _DAY.items())
_FIXED_DAY = f"{{% macro strftime_now(form) %}}{{{{ form{_FILTERS} }}}}{{% endmacro %}}"


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """Where each begins and ends in the text."""


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


class ChatFormat:
    """A tokenizer's chat template. A tokenizer without one is given the plain one."""

    def __init__(self, tokenizer: Any) -> None:
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        self._tokenizer, mark = tokenizer, "Sample"
        try:
            text = self._render(
                [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": mark}]
            )
        except ValueError as error:
            raise InputError(f"{error}. {_ADVICE}.") from None
        if mark not in text:
            raise InputError(f"the chat template leaves out an answer that is plain text. {_ADVICE}.")
        self._special = tuple(filter(str.strip, tokenizer.get_added_vocab()))
        tail = text.rpartition(mark)[2].lstrip()
        self.end: str = max(filter(tail.startswith, self._special), key=len, default=tokenizer.eos_token)
        """The token that ends an answer."""

    def _render(self, messages: Sequence[Message], tools: Any = None, asks: bool = False) -> str:
        template = self._tokenizer.get_chat_template(tools=tools)
        options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": asks}
        options["chat_template"] = _FIXED_DAY * ("strftime_now" in template) + template
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), tools=tools, **options))
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template refuses the chat: {error}") from None

    def _check_tools(self, messages: Sequence[Message], tools: Any) -> None:
        """A template that does not know tools drops them without a word."""
        has_calls = any(message.get("tool_calls") for message in messages)
        if not (tools or has_calls):
            return
        whole, bare = self._render(messages, tools), [_without_calls(message) for message in messages]
        if (tools and whole == self._render(messages)) or (has_calls and whole == self._render(bare, tools)):
            raise ValueError("the chat template has no place for tools. Choose a model whose template has")

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """The tokens after which the model answers."""
        self._check_tools(messages, tools)
        return self._tokenizer.encode(self._render(messages, tools, asks=True), add_special_tokens=False)

    def rendered(self, messages: Sequence[Message], tools: Any = None) -> list[Rendered]:
        """The chat as one text; or as several, where the template rewrites earlier answers, as Qwen3's does.

        Raises a ValueError that says why a chat can't be used.
        """
        self._check_tools(messages, tools)
        texts: list[Rendered] = []
        for turn in (turn for turn, message in enumerate(messages) if turn and is_trained(message)):
            prompt, text = (
                self._render(messages[:turn], tools, True),
                self._render(messages[: turn + 1], tools),
            )
            start = len(commonprefix([prompt, text]))  # noqa: RUF071
            # A prompt may open the model's thinking, which a given answer lacks. No more may differ.
            if start < len(prompt) and not text.startswith(self._render(messages[:turn], tools).rstrip()):
                raise ValueError(f"the chat template rewrites a prompt once it has its answer. {_ADVICE}")
            if (end := text.rfind(self.end, start)) >= 0:
                text = text[: end + len(self.end)]
            elif not text.endswith(self._special):
                text += self.end
            earlier = texts.pop().answers if texts and text.startswith(texts[-1].text) else []
            texts.append(Rendered(text, [*earlier, (start, len(text))]))
        return texts

    def marked(self, texts: Sequence[Rendered]) -> list[NDArray[np.int32]]:
        """For each token of each text, its id, and 1 if it belongs to an answer."""
        encoded = self._tokenizer(
            [each.text for each in texts], add_special_tokens=False, return_offsets_mapping=True
        )
        rows = []
        for each, ids, offsets in zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            (starts, ends), is_answer = np.array(offsets).T, np.zeros(len(ids), bool)
            for first, last in each.answers:
                is_answer |= ((ends > first) | (starts >= first)) & (starts < last)
            rows.append(np.stack([ids, is_answer], 1).astype(np.int32))
        return rows

    def answer_bytes(self, rendered: Rendered) -> int:
        """The size of the answers in UTF-8, without their end tokens."""
        answers = (rendered.text[first:last].removesuffix(self.end) for first, last in rendered.answers)
        return sum(len(answer.encode()) for answer in answers)
