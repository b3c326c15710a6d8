"""The errors that a user can act on. Each message is one line that names the cause."""


class BnnrtError(Exception):
    """Bad input or a missing component: exit status 2."""


class ArgumentError(BnnrtError, TypeError):
    """A function was handed the wrong kind of thing."""


class VerificationError(BnnrtError):
    """A converted model does not compute what its source computes: exit status 1."""


def one_line(error: BaseException) -> str:
    """Another library's message, made fit to quote in ours."""
    return " ".join(str(error).split())
