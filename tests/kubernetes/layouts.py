"""Builds images from this machine's programs, as OCI layouts in the working folder.

    layouts.py pause         holds a pod's namespaces
    layouts.py base PURSER   stands in for the Containerfile's base image: the libraries of PURSER
    layouts.py box PURSER    stands in for `image = "host"`: Python, BusyBox and `tests/programs`
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "fixtures"))

from images import Files, in_place, libraries, output_of, toolbox, write_layout

BUSYBOX = Path("/bin/busybox")


def box(purser: Path) -> Files:
    applets = {Path("/bin", name): BUSYBOX for name in output_of(BUSYBOX, "--list").split()}
    passwd = Path("passwd")
    passwd.write_text("root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n")
    own = {
        Path("/bin/purser"): purser,
        Path("/etc/passwd"): passwd,
        Path("/programs/ask_database.py"): Path(__file__).with_name("ask_database.py"),
    }
    # BusyBox lacks these as the tests use them, and its shell would prefer its own.
    real = ["/usr/bin/dash", "/usr/bin/date", "/usr/bin/flock"]
    own |= in_place(real) | {Path("/bin/sh"): Path(real[0])}
    return toolbox() | applets | libraries(purser, *real) | own


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["pause"]:
            script = "trap exit TERM; /busybox sleep inf & wait"
            write_layout("pause", {Path("/busybox"): BUSYBOX}, ["/busybox", "sh", "-c", script])
        case ["base", purser]:
            write_layout("base", libraries(purser), [])
        case ["box", purser]:
            write_layout("box", box(Path(purser)), [])
        case _:
            sys.exit(__doc__)
