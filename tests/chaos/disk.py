"""A disk whose power can be cut: ext4 in a file, on a loop device. It needs Linux and the right to mount."""

import fcntl
import os
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

# EXT4_IOC_SHUTDOWN with NOLOGFLUSH, which the kernel's own crash tests use: from then on nothing reaches the disk.
_SHUTDOWN, _WITHOUT_FLUSH = 0x8004587D, struct.pack("I", 2)
_LOOP_DEVICES = 7
# Sparse, so it takes only what is written.
_BYTES = 16 << 30
# `read` returns when this process is gone, however it ended.
_UNMOUNT_AFTERWARDS = 'trap "" HUP INT TERM; read -r _; umount --lazy "$0"'


class NoPowerCuts(Exception):
    """This machine does not allow it. The text says why."""


class Disk:
    def __init__(self, folder):
        self.folder = folder
        self._image = folder.with_suffix(".img")

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        with self._image.open("wb") as image:
            image.truncate(_BYTES)
        _run("mkfs.ext4", "-q", "-N", "65536", "-J", "size=16", "-E", "nodiscard", self._image)
        self._mount()
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _UNMOUNT_AFTERWARDS, self.folder], stdin=subprocess.PIPE, process_group=0
        )
        return self

    def __exit__(self, *_):
        self._watchdog.communicate()

    def cut_power(self):
        """Whatever was written and not flushed is lost."""
        handle = os.open(self.folder, os.O_RDONLY)
        try:
            device = os.fstat(handle).st_dev
            # On a folder that is not our mount, this would stop the machine's own file system.
            if (
                device != self._device
                or device == self.folder.parent.stat().st_dev
                or os.major(device) != _LOOP_DEVICES
            ):
                raise NoPowerCuts(f"{self.folder} is not on a loop device of its own")
            fcntl.ioctl(handle, _SHUTDOWN, _WITHOUT_FLUSH)
        finally:
            os.close(handle)

    def power_on(self):
        """Every process that had a file open must have ended."""
        _run("umount", self.folder)
        self._mount()

    def _mount(self):
        _run("mount", "-o", "loop,noinit_itable", self._image, self.folder)
        self._device = self.folder.stat().st_dev


@cache
def why_no_power_cuts():
    """None if they work here: a trial must keep a flushed file, and lose one that was not."""
    try:
        with tempfile.TemporaryDirectory() as folder, Disk(Path(folder, "disk")) as disk:
            with (disk.folder / "flushed").open("wb", buffering=0) as file:
                file.write(b"x")
                os.fsync(file.fileno())
            (disk.folder / "unflushed").write_bytes(b"x")
            disk.cut_power()
            disk.power_on()
            kept = [path.name for path in disk.folder.glob("*flushed") if path.read_bytes()]
    except (NoPowerCuts, OSError) as error:
        return str(error)
    return None if kept == ["flushed"] else f"a trial kept {kept or 'no file'}"


def _run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise NoPowerCuts(f"{command[0]} failed: {' '.join(done.stderr.split())}")
