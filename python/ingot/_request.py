"""A request in the JSON of OpenAI's API."""

import json
import threading
from collections.abc import Mapping
from ctypes import c_char_p
from typing import Any, Literal, get_args

from ._errors import Cancelled, InvalidRequest
from ._library import Failure, Handle, checked, library, to_json

Json = dict[str, Any]
Endpoint = Literal["chat/completions", "completions", "responses", "embeddings", "rerank"]  # as in ingot.h

READ_JSON, READ_TIMEOUT, READ_END, READ_FAILED = range(4)
SIGNAL_SECONDS = 0.1  # Python handles Ctrl-C only between calls


class Request:
    """Runs from the moment it is made. It yields the reply or, with `"stream": True`, each chunk of it."""

    def __init__(self, model: Handle, endpoint: Endpoint, body: Mapping[str, Any]) -> None:
        names = get_args(Endpoint)
        if endpoint not in names:
            raise InvalidRequest(f"the endpoint must be one of {', '.join(names)}")
        pointer = checked(library().ingot_submit, model.pointer, names.index(endpoint), to_json(dict(body)))
        self._handle: Handle | None = Handle(pointer, library().ingot_request_free, model)
        self._has_ended = False
        self._reading = threading.Lock()

    def __iter__(self) -> "Request":
        return self

    def __next__(self) -> Json:
        with self._reading:
            try:
                while not self._has_ended:
                    if (found := self._read()) is not None:
                        return found
            except BaseException:
                self.cancel()
                raise
        raise StopIteration

    def _read(self) -> Json | None:
        handle, text, failure = self._handle, c_char_p(), Failure()
        if not handle:
            raise Cancelled("the request was cancelled")
        status = library().ingot_read(handle.pointer, SIGNAL_SECONDS, text, failure)
        if status == READ_END:
            self._has_ended, self._handle = True, None
        found = json.loads(text.value) if text.value else None
        del handle  # or a traceback would keep the model loaded
        if status == READ_FAILED:
            raise failure.exception()
        return found

    def result(self) -> Json:
        """Waits for the reply to a request that is not streamed."""
        *_, last = self
        return last

    def cancel(self) -> None:
        """Stops the work. Any thread may call it; a reader then gets Cancelled."""
        handle, self._handle = self._handle, None
        if handle:
            library().ingot_cancel(handle.pointer)
