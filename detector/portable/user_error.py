"""The error that a user can mend."""


class UserError(ValueError):
    """A wrong key, path or file. The message names the cause and the fix; commands print it and exit with 2."""
