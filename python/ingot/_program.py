"""Converting and measuring. These run the package's program, so they have all of its options, give its memory
back when they end, and stop cleanly at Ctrl-C."""

import json
import logging
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ._errors import Error, InvalidRequest
from ._files import PROGRAM, name_certificates
from ._library import log
from ._model import PathLike
from ._request import Json

Option = PathLike | float | bool | Sequence[PathLike] | None
EXIT_USAGE = 2


@dataclass(frozen=True)
class Conversion:
    path: Path  # of the file, or of its first part
    quant: str
    bytes: int
    bits_per_weight: float
    report: Json = field(repr=False)  # all that `ingot convert --json` says of this file


@dataclass(frozen=True)
class Evaluation:
    kl_mean: float
    top1_agreement: float
    perplexity: float
    perplexity_ratio: float  # to the teacher's
    report: Json = field(repr=False)  # all that `ingot eval --json` says


def flags_of(options: dict[str, Option]) -> list[str]:
    """tensor_type=["a", "b"] becomes --tensor-type=a --tensor-type=b, and pure=True becomes --pure."""
    flags = []
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                text = os.fspath(value) if isinstance(value, os.PathLike) else value
                flags.append(flag if value is True else f"{flag}={text}")
    return flags


def log_output(process: subprocess.Popen[str]) -> str:
    """Passes the program's log on, and returns its error message."""
    assert process.stderr
    message = ""
    for line in map(str.rstrip, process.stderr):
        if line.startswith("ingot: "):
            message = line.removeprefix("ingot: ")
        else:
            is_warning = line.startswith("warning: ")
            log.log(logging.WARNING if is_warning else logging.INFO, "%s", line.removeprefix("warning: "))
    return message


def run(command: str, model: PathLike, options: dict[str, Option]) -> Json:
    name_certificates()
    words = [os.fspath(PROGRAM), command, "--json", *flags_of(options), "--", os.fspath(model)]
    with tempfile.TemporaryFile() as result:
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=result, stderr=subprocess.PIPE, errors="replace"
        ) as process:
            try:
                message = log_output(process)
            except BaseException:
                process.terminate()
                process.wait()
                raise
        if process.returncode != 0:
            kind = InvalidRequest if process.returncode == EXIT_USAGE else Error
            raise kind(message or f"ingot {command} ended with status {process.returncode}")
        result.seek(0)
        return dict(json.load(result))


def convert(
    model: PathLike, output: PathLike | None = None, *, quant: str | None = None, **options: Option
) -> Conversion:
    """Writes a model as one GGUF. `options` are the other flags of `ingot convert`, as in calibrate=True."""
    choices = (quant, options.get("outtype"), options.get("size"))
    names_several = any(isinstance(choice, list | tuple) or "," in str(choice) for choice in choices)
    if names_several or options.get("ladder") or options.get("format") not in (None, "gguf"):
        raise InvalidRequest(
            "convert() writes one GGUF; call it for each, or use the `ingot convert` command"
        )
    (made,) = run("convert", model, {"output": output, "quant": quant, **options})["outputs"]
    return Conversion(Path(made["files"][0]), made["quant"], made["bytes"], made["bits_per_weight"], made)


def make_teacher(model: PathLike, output: PathLike, **options: Option) -> Path:
    """Stores an unquantized model's predictions for evaluate(). `options` are `ingot teacher`'s flags."""
    return Path(run("teacher", model, {"output": output, **options})["path"])


def evaluate(model: PathLike, teacher: PathLike, **options: Option) -> Evaluation:
    """Measures how far a GGUF is from its teacher. `options` are the other flags of `ingot eval`."""
    report = run("eval", model, {"teacher": teacher, **options})
    quality = report["quality"]
    if quality.get("kl_mean") is None:
        raise Error("every point of the teacher repeats or was calibrated on; make one from other text")
    names = ("kl_mean", "top1_agreement", "perplexity", "perplexity_ratio")
    return Evaluation(**{name: quality[name] for name in names}, report=report)
