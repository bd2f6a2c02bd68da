"""Replies as typed objects, whole or piece by piece."""

from dataclasses import dataclass, field
from typing import Literal

from ._request import Json, Request


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Piece:
    """What a streamed reply has gained."""

    text: str
    reasoning: str


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None  # None until it has ended
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's
    completion_tokens: int = 0

    @property
    def message(self) -> Json:
        """The reply as the next message of its conversation."""
        message: Json = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message

    def _add(self, chunk: Json) -> Piece:
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        choice = chunk["choices"][0] if chunk["choices"] else {}
        delta = choice.get("delta", {})
        for call in delta.get("tool_calls") or []:
            if call["index"] == len(self.tool_calls):
                self.tool_calls.append(ToolCall(call["id"], call["function"]["name"], ""))
            self.tool_calls[call["index"]].arguments += call["function"].get("arguments", "")
        piece = Piece(choice.get("text") or delta.get("content") or "", delta.get("reasoning_content") or "")
        self.text += piece.text
        self.reasoning += piece.reasoning
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        return piece


class Stream:
    """Yields a reply's pieces as they are written. `reply` is all that has been read so far. The work stops
    once the stream is cancelled, left as a context manager or no longer referred to."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.reply = Reply()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Piece:
        while True:
            piece = self.reply._add(next(self._request))
            if piece.text or piece.reasoning:
                return piece

    def result(self) -> Reply:
        """Waits for the rest."""
        for _ in self:
            pass
        return self.reply

    def cancel(self) -> None:
        self._request.cancel()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
