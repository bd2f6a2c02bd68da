"""The calls of ingot.h, through ctypes. Each releases the GIL while it runs."""

import atexit
import ctypes
import functools
import json
import logging
import os
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int32, c_size_t, c_void_p
from typing import Any

from ._errors import BY_KIND, Error
from ._files import LIBRARY, name_certificates

log = logging.getLogger("ingot")


class Failure(ctypes.Structure):
    _fields_ = [("message", ctypes.c_char * 1024)]

    @property
    def kind(self) -> int:
        return int(library().ingot_error_kind_of(self))

    def exception(self) -> Error:
        return BY_KIND.get(self.kind, Error)(self.message.decode(errors="replace"))


LogCallback = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p)
FAILURE = POINTER(Failure)
SIGNATURES: dict[str, list[Any]] = {  # the result, then the arguments
    "ingot_version": [c_char_p],
    "ingot_error_kind_of": [c_int, FAILURE],
    "ingot_set_log": [None, LogCallback, c_void_p],
    "ingot_open_json": [c_void_p, c_char_p, c_char_p, FAILURE],
    "ingot_close": [None, c_void_p],
    "ingot_device": [c_char_p, c_void_p],
    "ingot_context": [c_int, c_void_p],
    "ingot_tokenize": [c_bool, c_void_p, c_char_p, POINTER(POINTER(c_int32)), POINTER(c_size_t), FAILURE],
    "ingot_submit": [c_void_p, c_void_p, c_int, c_char_p, FAILURE],
    "ingot_read": [c_int, c_void_p, c_double, POINTER(c_char_p), FAILURE],
    "ingot_cancel": [None, c_void_p],
    "ingot_request_free": [None, c_void_p],
    "free": [None, c_void_p],
}


this_thread = threading.local()


def pass_to_logging(_user: int, level: int, line: bytes) -> None:
    this_thread.is_logging = True
    try:
        log.log((logging.DEBUG, logging.INFO, logging.WARNING)[level], "%s", line.decode(errors="replace"))
    finally:
        this_thread.is_logging = False


LOG_CALLBACK = LogCallback(pass_to_logging)  # the library holds no reference of its own


@functools.cache
def library() -> ctypes.CDLL:
    name_certificates()
    loaded = ctypes.CDLL(str(LIBRARY))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    loaded.ingot_set_log(LOG_CALLBACK, None)
    # The library's threads must not call into an interpreter that is shutting down.
    atexit.register(loaded.ingot_set_log, LogCallback(), None)
    return loaded


def version() -> str:
    return str(library().ingot_version().decode())


def checked(function: Callable[..., int | None], *arguments: object) -> int:
    """Calls a function whose last argument is an error, and raises that if the result is false or NULL."""
    failure = Failure()
    if result := function(*arguments, failure):
        return result
    raise failure.exception()


def to_json(value: object) -> bytes:
    return json.dumps(value, allow_nan=False, default=os.fspath).encode()


class Handle:
    """A pointer that is released once nothing refers to it, so no thread can lose it in the middle of a call.
    It keeps its `owner` alive until then."""

    def __init__(self, pointer: int, release: Callable[[int], None], owner: "Handle | None" = None) -> None:
        self._pointer, self._process = pointer, os.getpid()
        # At exit, another thread may still be using it.
        weakref.finalize(self, _release, release, pointer, self._process, owner).atexit = False

    @property
    def pointer(self) -> int:
        if os.getpid() != self._process:
            raise Error("a model's threads do not survive fork(); open it in the process that uses it")
        return self._pointer


def _release(release: Callable[[int], None], pointer: int, process: int, owner: Handle | None) -> None:
    # The garbage collector may run inside the log's callback, which must not call the library.
    if getattr(this_thread, "is_logging", False):
        threading.Thread(target=_release, args=(release, pointer, process, owner), daemon=True).start()
    elif os.getpid() == process:
        release(pointer)
