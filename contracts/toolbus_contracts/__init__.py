"""Messages, subjects, errors and the rules of a call's life. Nothing here does I/O."""
