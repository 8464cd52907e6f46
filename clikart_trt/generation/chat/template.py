"""A model's chat template, and what trying it out shows of it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from clikart_trt.generation.chat.control_tokens import ControlTokens, Rendered, new_mark
from clikart_trt.generation.params import RequestError

if TYPE_CHECKING:
    from clikart_trt.generation.vocabulary import Vocabulary

Message = Mapping[str, Any]
QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": "Hello"}
_SPLIT_AT = re.compile(r"""split\(\s*['"](</\w+>)['"]""")


def check_messages(messages: Sequence[Any]) -> None:
    for message in messages:
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (message.get("content") is not None or message.get("tool_calls"))
        ):
            raise RequestError("Every chat message needs a role and content.", "messages")
        parts = message["content"] if isinstance(message.get("content"), list | tuple) else ()
        if not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
            raise RequestError("A message's parts must all be text.", "messages")


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        templates = vocabulary.tokenizer.chat_template
        if not templates:
            raise RequestError("This model has no chat template. Send it plain text.", "messages")
        self.source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        samples = [
            self.try_out(messages)
            for messages in (
                [QUESTION, _ANSWER, QUESTION],
                [{**QUESTION, "role": "system"}, QUESTION],
                [QUESTION, _ANSWER, {**QUESTION, "role": "tool"}],
            )
        ]
        self.takes_system = samples[1].count("Hello") == 2
        self.added_tokens = vocabulary.tokenizer.get_added_vocab().keys()
        self.control_tokens = ControlTokens(vocabulary, "\n".join([self.source, *samples]))
        # A template that looks for </think> in a reply expects the model's own token there.
        tags = {t for end in _SPLIT_AT.findall(self.source) for t in (end, end.replace("/", ""))}
        self._in_replies = tags - set(vocabulary.special.values())
        in_parts = {**QUESTION, "content": [{"type": "text", "text": "Hello"}]}
        self._takes_parts = self.try_out([in_parts]).count("Hello") == 1 and (
            "'text'" not in self.try_out([in_parts])
        )

    def try_out(self, messages: Sequence[Message], **arguments: Any) -> str:
        """The text for messages of our own, or none if the template refuses them."""
        with suppress(RequestError):
            return self._apply(messages, {"add_generation_prompt": True} | arguments)
        return ""

    def render(self, messages: Sequence[Message], /, **arguments: Any) -> Rendered:
        """`arguments` go to `apply_chat_template`. Their strings stay text, like the messages'."""
        mark = new_mark()
        try:
            marked = [self._marked(message, mark) for message in messages]
            arguments = {k: self.control_tokens.mark(v, mark) for k, v in arguments.items()}
        except RecursionError:
            raise RequestError("The messages are nested too deeply.", "messages") from None
        return Rendered.of(self._apply(marked, arguments), mark)

    def _marked(self, message: Message, mark: str) -> Message:
        tokens, content = self.control_tokens, message.get("content")
        if isinstance(content, list | tuple) and not self._takes_parts:
            content = "\n".join(part["text"] for part in content)
        allowed = self._in_replies if message["role"] == "assistant" else ()
        marked = tokens.mark({k: v for k, v in message.items() if k != "content"}, mark)
        if isinstance(name := message.get("name"), str):
            marked["name"] = tokens.mark_name(name, mark)
        return marked | {"content": tokens.mark("" if content is None else content, mark, allowed)}

    def _apply(self, messages: Sequence[Message], arguments: dict[str, Any]) -> str:
        tokenizer = self.vocabulary.tokenizer
        named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
        usable = {"default", "tool_use"} if arguments.get("tools") else {"default"}
        if named and not usable & named.keys():
            raise RequestError(
                f"This model's chat templates are named {', '.join(sorted(named))}, and none is "
                "the default. Render the chat with `runtime.tokenizer`, and send it as text.",
                "messages",
            )
        try:
            return tokenizer.apply_chat_template(list(messages), tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).partition("\n")[0][:300]
            raise RequestError(
                f"The chat template refused the messages: {cause}", "messages"
            ) from None
