"""A loaded model."""

from __future__ import annotations

import base64
import ctypes
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from ._errors import Error, InvalidRequest
from ._library import Handle, checked, library, to_json
from ._replies import Reply, Stream
from ._request import Endpoint, Json, Request

if TYPE_CHECKING:
    from typing import Unpack

PathLike = str | os.PathLike[str]
Messages = str | Sequence[Mapping[str, Any]]
INPUTS_AT_ONCE = 2048  # the most that one request may have


class Options(TypedDict, total=False):
    """As the flags of `ingot serve` with these names."""

    quant: str
    threads: int
    context: int
    device: Literal["auto", "cpu", "cuda"]
    gpu_layers: int
    gpu_memory: str
    kv_type: Literal["f16", "q8_0", "f32", "q4_0"]
    exact: bool
    parallel: int
    pool_tokens: int
    cache_dir: PathLike
    draft: PathLike
    speculation: bool
    mmproj: PathLike
    images: bool
    chat_template_file: PathLike


class Settings(TypedDict, total=False):
    """Fields of OpenAI's request. Those that are left out take the model's defaults."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: str | Sequence[str]
    response_format: Mapping[str, Any]
    grammar: str
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    reasoning_effort: str
    chat_template_kwargs: Mapping[str, Any]
    extra: Mapping[str, Any]  # any other field that the server takes


def image(file: PathLike | bytes) -> Json:
    """A PNG or JPEG, as a part of a message's content."""
    data = file if isinstance(file, bytes) else Path(file).read_bytes()
    kind = "png" if data.startswith(b"\x89PNG") else "jpeg"
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def c_string(text: bytes, what: str) -> bytes:
    if b"\0" in text:
        raise InvalidRequest(f"{what} must not hold a NUL character")
    return text


def open_interruptibly(name: bytes, options: bytes) -> Handle:
    """A download can take minutes, and Python handles Ctrl-C only between calls, so another thread makes this
    one. After an interrupt it runs on, and its result is released."""
    opened: Future[Handle] = Future()
    loaded = library()

    def work() -> None:
        try:
            opened.set_result(Handle(checked(loaded.ingot_open_json, name, options), loaded.ingot_close))
        except BaseException as failure:
            opened.set_exception(failure)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join()
    return opened.result()


class Model:
    """`name` is a GGUF file, a Hugging Face folder or org/repo[:quant]. What is not yet a GGUF is downloaded
    and converted once. Threads may share a model, and their requests are batched."""

    def __init__(self, name: PathLike, **options: Unpack[Options]) -> None:
        handle = open_interruptibly(c_string(os.fsencode(name), "a model's name"), to_json(options))
        self._handle: Handle | None = handle
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.context: int = library().ingot_context(handle.pointer)
        self.device: str = library().ingot_device(handle.pointer).decode(errors="replace")

    def close(self) -> None:
        """Cancels the requests that still run, and unloads the model."""
        with self._lock:
            self._handle, running = None, list(self._requests)
        for request in running:
            request.cancel()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_handle(self) -> Handle:
        if handle := self._handle:
            return handle
        raise Error("the model is closed")

    def submit(self, endpoint: Endpoint, body: Mapping[str, Any]) -> Request:
        """Starts any request that `ingot serve` takes at /v1/ENDPOINT."""
        request = Request(self._open_handle(), endpoint, body)
        with self._lock:
            self._requests.add(request)
            if not self._handle:
                request.cancel()
        return request

    def _reply(self, endpoint: Endpoint, body: Json, stream: bool, settings: Settings) -> Reply | Stream:
        # The API ignores a field that it does not know, which would hide a typo.
        if unknown := sorted(settings.keys() - Settings.__annotations__.keys()):
            raise TypeError(f"there is no setting {unknown[0]!r}; other fields go in extra={{...}}")
        given = {**settings, **(settings.get("extra") or {}), "extra": None}
        # A null would replace generate()'s own max_tokens, and the API would then stop after 16 tokens.
        fields: Json = {name: value for name, value in given.items() if value is not None}
        if fields.get("n", 1) != 1:
            raise InvalidRequest("a Reply is one choice; use submit() for several")
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        pieces = Stream(self.submit(endpoint, body | fields | streamed))
        return pieces if stream else pieces.result()

    @overload
    def generate(
        self, prompt: str, *, stream: Literal[False] = False, **settings: Unpack[Settings]
    ) -> Reply: ...
    @overload
    def generate(self, prompt: str, *, stream: Literal[True], **settings: Unpack[Settings]) -> Stream: ...
    def generate(self, prompt: str, *, stream: bool = False, **settings: Unpack[Settings]) -> Reply | Stream:
        """Continues a text as it is. Without max_tokens, it goes on until the model or the context ends."""
        if not isinstance(prompt, str):
            raise TypeError("the prompt must be a string")
        return self._reply("completions", {"prompt": prompt, "max_tokens": -1}, stream, settings)

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **settings: Unpack[Settings]
    ) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **settings: Unpack[Settings]) -> Stream: ...
    def chat(
        self, messages: Messages, *, stream: bool = False, **settings: Unpack[Settings]
    ) -> Reply | Stream:
        """Answers a conversation in OpenAI's form. A string is one message of the user's."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return self._reply("chat/completions", {"messages": turns}, stream, settings)

    def embed(self, texts: Iterable[str], *, dimensions: int | None = None) -> list[list[float]]:
        """One vector for each text."""
        if isinstance(texts, str):
            raise TypeError("embed() takes a list of texts, such as [text]")
        inputs = list(texts)
        vectors: list[list[float]] = []
        for start in range(0, len(inputs), INPUTS_AT_ONCE):
            body = {"input": inputs[start : start + INPUTS_AT_ONCE], "dimensions": dimensions}
            try:
                vectors += [row["embedding"] for row in self.submit("embeddings", body).result()["data"]]
            except InvalidRequest as refusal:
                if start:
                    raise type(refusal)(f"counting from text {start}: {refusal}") from None
                raise
        return vectors

    def rerank(self, query: str, documents: Sequence[str]) -> list[tuple[int, float]]:
        """Each document's index and score, best first."""
        if isinstance(documents, str):
            raise TypeError("rerank() takes a list of documents")
        if not (texts := list(documents)):
            return []
        reply = self.submit("rerank", {"query": query, "documents": texts}).result()
        return [(row["index"], row["relevance_score"]) for row in reply["results"]]

    def tokenize(self, text: str) -> list[int]:
        """The tokens that generate() makes of a prompt."""
        handle, tokens, count = self._open_handle(), ctypes.POINTER(ctypes.c_int32)(), ctypes.c_size_t()
        checked(library().ingot_tokenize, handle.pointer, c_string(text.encode(), "the text"), tokens, count)
        ids = list(tokens[: count.value])
        library().free(tokens)
        return ids
