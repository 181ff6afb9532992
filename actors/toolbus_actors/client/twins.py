"""The classes of the blocking twins. Their methods are those of the async classes; twins.pyi lists them for editors."""

from toolbus_actors.runtime.blocking import Blocking


class BusMethods(Blocking, of="Bus"):
    """The methods of `Bus`, without `await`."""

    __slots__ = ()


class SyncSession(Blocking, of="Session"):
    """A `Session` whose methods block. Made by `SyncBus.session`."""

    __slots__ = ()


class SyncArtifacts(Blocking, of="Artifacts"):
    """`Artifacts` whose methods block."""

    __slots__ = ()


class SyncEvent(Blocking, of="Event"):
    """An `Event` whose methods block."""

    __slots__ = ()
