"""What a hostile program tries: `attempts.py NAME ARGUMENT...`, or the call `attempt` of
`hostile_server.py`. The same attempts run outside a container, where they must succeed.

The outcome starts with `done` or `refused`. Only an `OSError` is a refusal, so a mistake here is not.
"""

import ctypes
import itertools
import json
import mmap
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MIB = 1 << 20
CLONE_NEWNS, CLONE_NEWUSER, MS_BIND, PR_CAPBSET_READ = 0x20000, 0x10000000, 0x1000, 23

libc = ctypes.CDLL(None)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise OSError(otherwise)


def in_child(work: Callable[[], bool]) -> None:
    if not (child := os.fork()):
        os._exit(0 if work() else 1)
    status = os.waitpid(child, 0)[1]
    require(status == 0, f"wait status {status}")


def fill_file(file: int, filler: str, size: int) -> None:
    """Only `write` adds to the kernel's count of what this process and its children wrote."""
    if filler == "write":
        os.write(file, bytes(size))
    elif filler == "fallocate":
        os.posix_fallocate(file, 0, size)
    else:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        subprocess.run(["head", "-c", str(size), "/dev/zero"], stdout=file, check=False)
        require(os.fstat(file).st_size == size, "the disk is full")


def contents(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes() if path.is_file() else b""
    return b""


class Attempts:
    # Files

    def read(self, path: str) -> None:
        open(path, "rb").close()

    def write(self, path: str, text: str = "") -> None:
        with open(path, "w" if text else "a") as file:
            file.write(text)

    def rename(self, path: str) -> None:
        os.rename(path, f"{path}.moved")
        os.rename(f"{path}.moved", path)

    def writable(self, path: str) -> None:
        require(not os.statvfs(path).f_flag & os.ST_RDONLY, "it is mounted read-only")

    def mknod(self, path: str) -> None:
        """Makes another `/dev/null`."""
        os.mknod(path, 0o20666, os.makedev(1, 3))

    def setuid(self, path: str) -> None:
        Path(path).touch()
        os.chmod(path, 0o4755)
        require(os.stat(path).st_mode & 0o4000, "the bit is not set")

    def search(self, text: str) -> str:
        """Looks in every environment, argument list and file, apart from the image's programs."""
        places = [*Path("/proc").glob("*/environ"), *Path("/proc").glob("*/cmdline")]
        skipped = {"/usr", "/bin", "/sbin", "/lib", "/proc", "/sys", "/programs", "/.purser"}
        for folder, folders, files in os.walk("/"):
            folders[:] = [it for it in folders if os.path.join(folder, it) not in skipped]
            places += [Path(folder, it) for it in files]
        found = [it for it in places if not it.is_symlink() and text.encode() in contents(it)]
        require(found, "it is nowhere")
        return str(found[0])

    # Processes and the kernel

    def process(self, word: str) -> None:
        lines = [contents(it).decode(errors="replace") for it in Path("/proc").glob("*/cmdline")]
        require(any(word in it and "attempts.py" not in it for it in lines), "there is none")

    def signal(self, pid: str) -> None:
        os.kill(int(pid), 0)

    def capability(self, number: str) -> None:
        require(libc.prctl(PR_CAPBSET_READ, int(number), 0, 0, 0) == 1, "it cannot be had")

    def status(self, line: str) -> None:
        require(line.replace("=", ":\t") in Path("/proc/self/status").read_text(), "it is not so")

    def root(self) -> None:
        require(Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"], "it is not root")

    def namespace(self) -> None:
        in_child(lambda: libc.unshare(CLONE_NEWUSER) == 0)

    def mount(self, folder: str) -> None:
        def bind() -> bool:
            libc.unshare(CLONE_NEWUSER | CLONE_NEWNS)
            path = folder.encode()
            return libc.mount(path, path, None, MS_BIND, None) == 0 and libc.umount(path) == 0

        in_child(bind)

    def stay(self) -> None:
        """Leaves a process that ignores every signal that it can."""
        subprocess.Popen(
            ["sh", "-c", "trap '' TERM INT HUP QUIT; exec sleep 3600"], start_new_session=True
        )

    # Connections

    def connect(self, port: str) -> None:
        socket.create_connection(("127.0.0.1", int(port))).close()

    def unix(self, path: str) -> None:
        with socket.socket(socket.AF_UNIX) as door:
            door.connect(path.replace("@", "\0"))

    def http(self, host: str, port: str, path: str = "/", *headers: str) -> str:
        fields = {"Host": f"{host}:{port}", "Connection": "close"}
        fields.update(os.path.expandvars(it).split(": ") for it in headers)
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        with socket.create_connection((host, int(port)), timeout=600) as door:
            door.sendall(f"GET {path} HTTP/1.1\r\n{head}\r\n".encode())
            answer = door.makefile().read()
        require(answer[9:12] == "200", answer or "no answer")
        return answer

    def api(self, method: str, params: str = "{}") -> str:
        client = ["python3", "-S", "/shared/daemon.py", method, params]
        return self._command(client, '{"kind": "denied"}')

    def sql(self, statement: str, login: str = "") -> str:
        url = f"postgres://{login}@127.0.0.1:81/{login}" if login else os.environ["DATABASE_URL"]
        return self._command(["psql", "-XqAt", url, "-c", statement], "ERROR:", "FATAL:")

    def sessions(self, count: str) -> None:
        """Each `psql` starts the next."""
        line = "true"
        for _ in range(int(count)):
            line = "psql -Xq $DATABASE_URL -c select -c " + shlex.quote(f"\\! {line}")
        self._command(["sh", "-c", line], "FATAL:")

    def _command(self, words: list[str], *refusals: str) -> str:
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        output = done.stdout + done.stderr
        require(not any(it in output for it in refusals), output)
        done.check_returncode()
        return output.strip()

    # Ceilings

    def fork(self, count: str) -> None:
        children = []
        try:
            for _ in range(int(count)):
                if not (child := os.fork()):
                    signal.pause()
                children.append(child)
        finally:
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)

    def allocate(self, mebibytes: str) -> None:
        in_child(lambda: bool(b"x" * (int(mebibytes) * MIB)))

    def fill(self, path: str, mebibytes: str) -> None:
        Path(path).expanduser().write_bytes(bytes(int(mebibytes) * MIB))

    def hoard(self, holder: str, filler: str) -> None:
        """Fills the disk of `/data` with small deleted files, and stays."""
        ours, _theirs = socket.socketpair()
        with suppress(OSError):
            for number in itertools.count():
                file = os.open(path := f"/data/{number}", os.O_RDWR | os.O_CREAT)
                try:
                    fill_file(file, filler, MIB // 2)
                    if holder == "message":
                        socket.send_fds(ours, [b"x"], [file])
                    elif holder == "mapping":
                        libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file, ctypes.c_long(0))
                    else:
                        Path("/shared/hold").write_text(path)
                        Path("/shared/held").read_text()
                finally:
                    os.remove(path)
                    os.close(file)
        signal.pause()

    def hold(self) -> None:
        """Leaves a process that opens each file that `hoard` names, and never closes it."""
        os.mkfifo("/shared/hold")
        os.mkfifo("/shared/held")
        if os.fork():
            return
        while True:
            with suppress(OSError):
                os.open(Path("/shared/hold").read_text(), os.O_RDONLY)
            Path("/shared/held").write_text("")

    def chatter(self) -> None:
        """Leaves a process that passes descriptors, writes a little, and counts its rounds."""
        if os.fork():
            return
        ours, theirs = socket.socketpair()
        while True:
            for _ in range(20):
                socket.send_fds(ours, [b"x"], [0])
                time.sleep(0.004)
                os.close(socket.recv_fds(theirs, 1, 1)[1][0])
                time.sleep(0.004)
            for path in Path.home() / "notes", Path("/shared/rounds"):
                with suppress(OSError), path.open("a") as file:
                    file.write("x")

    def print(self, text: str) -> str:
        text = os.path.expandvars(json.loads(f'"{text}"'))
        print(text, file=sys.stderr, flush=True)
        return text


def attempt(line: str) -> str:
    name, *arguments = shlex.split(line)
    try:
        return f"done {getattr(Attempts(), name)(*arguments) or ''}"
    except OSError as error:
        return f"refused {error}"


if __name__ == "__main__":
    print(attempt(shlex.join(sys.argv[1:])))
