"""Does the same seeded random operations in two folders, and says where their results differ.

usage: file_operations.py SEED COUNT FOLDER FOLDER
"""

import errno
import mmap
import os
import random
import stat
import sys
from collections.abc import Callable

NAMES = ["a", "b", "c", "é \n", os.fsdecode(b"\xff")]
FLAGS = [os.O_CREAT, os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW]
MOST_OPEN = 8


def describe(status: os.stat_result) -> tuple[int, ...]:
    """Without what file systems disagree on: a folder's size and its count of links."""
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return (status.st_mode, status.st_size, status.st_nlink)


class Side:
    """One folder. Its public methods are the operations."""

    def __init__(self, root: str, seed: int) -> None:
        self._root = root
        self._dice = random.Random(seed)
        self._open: list[int] = []

    def _relative(self) -> str:
        return "/".join(self._dice.choices(NAMES, k=self._dice.choice([1, 1, 2, 2, 3])))

    def _path(self) -> str:
        return f"{self._root}/{self._relative()}"

    def _file(self) -> int:
        return self._dice.choice(self._open) if self._open else -1

    def _number(self) -> int:
        return self._dice.randrange(self._dice.choice([10, 5000, 300_000]))

    def open(self) -> None:
        if len(self._open) == MOST_OPEN:
            os.close(self._open.pop(self._dice.randrange(MOST_OPEN)))
        flags = self._dice.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR])
        for flag in self._dice.sample(FLAGS, k=2):
            flags |= flag
        file = os.open(self._path(), flags, self._dice.choice([0o600, 0o666, 0o755]))
        if stat.S_ISDIR(os.fstat(file).st_mode):
            os.close(file)
        else:
            self._open.append(file)

    def write(self) -> int:
        return os.pwrite(self._file(), self._dice.randbytes(self._number()), self._number())

    def read(self) -> bytes:
        return os.pread(self._file(), self._number(), self._number())

    def map(self) -> bytes:
        with mmap.mmap(self._file(), 0) as mapped:
            mapped[self._number() % len(mapped)] = self._dice.randrange(256)
            return mapped[:]

    def resize(self) -> None:
        os.ftruncate(self._file(), self._number())

    def sync(self) -> tuple[int, ...]:
        file = self._file()
        os.fsync(file)
        return describe(os.fstat(file))

    def truncate(self) -> None:
        os.truncate(self._path(), self._number())

    def mkdir(self) -> None:
        os.mkdir(self._path(), self._dice.choice([0o700, 0o777]))

    def rmdir(self) -> None:
        os.rmdir(self._path())

    def unlink(self) -> None:
        os.unlink(self._path())

    def rename(self) -> None:
        os.rename(self._path(), self._path())

    def link(self) -> None:
        os.link(self._path(), self._path(), follow_symlinks=False)

    def symlink(self) -> None:
        os.symlink(self._relative(), self._path())

    def readlink(self) -> str:
        return os.readlink(self._path())

    def chmod(self) -> None:
        os.chmod(self._path(), 0o700 | self._dice.randrange(0o100))

    def utime(self) -> int:
        path, time = self._path(), self._dice.randrange(-(10**18), 2 * 10**18)
        os.utime(path, ns=(time, time))
        return os.stat(path).st_mtime_ns

    def status(self) -> tuple[int, ...]:
        return describe(os.stat(self._path(), follow_symlinks=self._dice.random() < 0.5))

    def listdir(self) -> list[str]:
        return sorted(os.listdir(self._dice.choice([self._root, self._path()])))


def outcome(operation: Callable[[], object]) -> tuple[bool, object]:
    try:
        return True, operation()
    except OSError as error:
        return False, errno.errorcode[error.errno or 0]
    except ValueError as error:
        return False, str(error)


def contents(path: str) -> object:
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        return describe(status), {name: contents(f"{path}/{name}") for name in os.listdir(path)}
    if stat.S_ISLNK(status.st_mode):
        return describe(status), os.readlink(path)
    with open(path, "rb") as file:
        return describe(status), file.read()


def compare(seed: int, count: int, folders: list[str]) -> str:
    for folder in folders:
        os.mkdir(folder)
    sides = [Side(folder, seed) for folder in folders]
    operations = [name for name in vars(Side) if not name.startswith("_")]
    worked = set()
    chosen = random.Random(-seed).choices([*operations, "open", "open", "mkdir"], k=count)
    for step, name in enumerate(chosen):
        one, other = (outcome(getattr(side, name)) for side in sides)
        if one != other:
            return f"step {step}, {name}: {one!r:.200} but {other!r:.200}"
        if one[0]:
            worked.add(name)
    if never := set(operations) - worked:
        return f"never succeeded: {never}"
    return "same" if contents(folders[0]) == contents(folders[1]) else "the trees differ"


if __name__ == "__main__":
    print(compare(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]), end="")
