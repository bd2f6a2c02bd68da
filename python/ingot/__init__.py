"""Run, convert and measure language models with ingot.

import ingot

with ingot.Model("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    for piece in model.chat("Why is the sky blue?", stream=True):
        print(piece.text, end="")
"""

from ._errors import Busy, Cancelled, Error, InvalidRequest, NotFound, OutOfMemory, TooLong
from ._library import version
from ._model import Model, Options, Settings, image
from ._program import Conversion, Evaluation, convert, evaluate, make_teacher
from ._replies import Piece, Reply, Stream, ToolCall
from ._request import Request

__all__ = [
    "Busy",
    "Cancelled",
    "Conversion",
    "Error",
    "Evaluation",
    "InvalidRequest",
    "Model",
    "NotFound",
    "Options",
    "OutOfMemory",
    "Piece",
    "Reply",
    "Request",
    "Settings",
    "Stream",
    "TooLong",
    "ToolCall",
    "convert",
    "evaluate",
    "image",
    "make_teacher",
    "version",
]
