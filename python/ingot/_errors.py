"""One exception for each of ingot.h's kinds of error."""


class Error(Exception):
    """Anything that ingot could not do. The message names the cause."""


class InvalidRequest(Error, ValueError):
    """A malformed option or request, or one that the model can't answer."""


class TooLong(InvalidRequest):
    """The prompt or input does not fit the context. Nothing is ever cut."""


class NotFound(Error):
    """No such file, repository or GPU."""


class OutOfMemory(Error, MemoryError):
    pass


class Busy(Error):
    """The same call may work later."""


class Cancelled(Error):
    pass


BY_KIND = dict(enumerate([Error, InvalidRequest, NotFound, OutOfMemory, Busy, Cancelled, TooLong]))
