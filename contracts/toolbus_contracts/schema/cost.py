"""Telling, before a check is made, whether it is sure to be quick."""


class Costly(Exception):
    """This check may take long. It must be made again where it can be stopped, away from the event loop."""


# The size of a value that takes a few milliseconds to parse and walk, at worst.
MAX_QUICK_SIZE = 2000


def size_of(data: bytes) -> int:
    """A measure of some JSON: at least the number of its values, and one more for each 32 bytes."""
    by_length = 1 + len(data) // 32
    return by_length if by_length > MAX_QUICK_SIZE else by_length + len(data) - len(data.translate(None, b",[{"))
