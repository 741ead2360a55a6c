"""Uses `purser exec AGENT` as a person at a terminal would, and prints its exit status."""

import fcntl
import os
import pty
import struct
import sys
import termios


def resize(rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def type_and_expect(keys: str, expected: str) -> None:
    os.write(terminal, keys.encode())
    seen = b""
    while expected.encode() not in seen:
        seen += os.read(terminal, 4096)


child, terminal = pty.fork()
if child == 0:
    os.execve(sys.argv[1], sys.argv[1:], os.environ | {"TERM": "vt100"})
type_and_expect("echo $TERM-$(tty)\n", "vt100-/dev/pts/")
resize(31, 97)
type_and_expect("until [ \"$(stty size)\" = '31 97' ]; do sleep 0.02; done; echo $((6 * 7))\n", "42")
type_and_expect("sh -c 'echo $((7 * 8)); exec sleep 600'\n", "56")
type_and_expect("\x03", "^C")
type_and_expect("echo status=$?\n", "status=130")
os.write(terminal, b"exit 9\n")
status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
print(status, "cooked" if termios.tcgetattr(terminal)[3] & termios.ICANON else "raw")
