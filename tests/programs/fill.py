"""fill.py WAY FOLDER: takes 32 MiB of a folder's disk in one of several ways, and stays.

It first waits until /shared/go is unlocked, so that its volume is at rest when it begins.
"""

import ctypes
import fcntl
import mmap
import os
import sys
import time
from pathlib import Path

SIZE = 32 << 20
WAY, FOLDER = sys.argv[1:]
os.chdir(FOLDER)


def wait() -> None:
    Path("/shared/ready").touch()
    fcntl.flock(os.open("/shared/go", os.O_RDONLY), fcntl.LOCK_SH)


def create(name: str) -> int:
    return os.open(name, os.O_RDWR | os.O_CREAT, 0o600)


def mapped(file: int) -> int:
    """Unlike Python's own mapping, it keeps no descriptor."""
    os.ftruncate(file, SIZE)
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = call(None, ctypes.c_size_t(SIZE), access, mmap.MAP_SHARED, file, ctypes.c_long(0))
    os.close(file)
    return address


if WAY == "empty-files":
    wait()
    for number in range(SIZE // 8192):
        os.close(create(str(number)))
elif WAY == "deep":
    # With the kernel's default limit on open files, 256 folders are watched.
    for _ in range(200):
        os.mkdir("d")
        os.chdir("d")
        os.chmod("..", 0)
    wait()
    os.write(create("file"), bytes(SIZE))
elif WAY == "deleted":
    os.mkdir("gone")
    deleted = create("gone/file")
    os.remove("gone/file")
    os.rmdir("gone")
    wait()
    os.write(deleted, bytes(SIZE))
elif WAY in ("mapped", "mapped-deleted"):
    memory = mapped(create("file"))
    if WAY == "mapped-deleted":
        os.remove("file")
    wait()
    ctypes.memset(memory, 1, SIZE)
elif WAY == "read-only":
    wait()
    for _ in range(SIZE >> 19):
        Path("file").write_bytes(bytes(1 << 19))
        os.open("/read-only/file", os.O_RDONLY)
        os.remove("file")
elif WAY == "spliced":
    spliced, (source, sink) = create("file"), os.pipe()
    wait()
    for _ in range(SIZE >> 16):
        os.write(sink, bytes(1 << 16))
        try:
            os.splice(source, spliced, 1 << 16)
        except OSError:
            os.write(spliced, os.read(source, 1 << 16))
elif WAY == "reserved":
    reserved = create("file")
    os.write(reserved, b"kept")
    wait()
    os.posix_fallocate(reserved, 0, SIZE)
time.sleep(600)
