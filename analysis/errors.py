"""The error that the command line shows as one line, with exit status 2."""


class InputError(ValueError):
    """An input cannot be used. The message names it, the cause and, where there is one, the way out."""
