"""The ways in which a command ends early, with a message and no traceback."""


class UserError(ValueError):
    """A wrong key, path or file. The message names the cause and the fix; commands print it and exit with 2."""


class TrainingFailed(RuntimeError):
    """The run diverged. The message holds the diagnosis; the exit status is 1."""


class Interrupted(BaseException):
    """A signal ended the command. The exit status is 128 plus its number, as a shell's would be."""

    def __init__(self, signal: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.signal = signal
