"""Builds images from this machine's programs, as OCI layouts in the working folder.

    layouts.py pause         holds a pod's namespaces
    layouts.py base PURSER   stands in for the Containerfile's base image: the libraries of PURSER
    layouts.py box PURSER    stands in for `image = "host"`: the programs that the tests run
"""

import os
import sys
from pathlib import Path
from shutil import which

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "fixtures"))

from images import (
    Files,
    in_place,
    libraries,
    node,
    output_of,
    toolbox,
    tree,
    write_layout,
)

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
    postgres = max(Path("/usr/lib/postgresql").glob("*/bin"))
    names = "dash bash curl date dd flock getent head pgbench psql seq setsid"
    path = f"{postgres}:/usr/bin:{os.environ['PATH']}"
    real = {Path("/usr/bin", it): Path(which(it, path=path) or it) for it in names.split()}
    own |= real | {Path("/bin/sh"): Path("/usr/bin/dash")}
    python = Path(os.__file__).parent
    modules = tree(python, str(python))
    extensions = python.glob("lib-dynload/*.so")
    linked = libraries(purser, *real.values(), *extensions)
    return node() | toolbox() | modules | applets | linked | own


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["pause"]:
            script = "trap exit TERM; /busybox sleep inf & wait"
            write_layout("pause", {Path("/busybox"): BUSYBOX}, ["/busybox", "sh", "-c", script])
        case ["base", purser]:
            certificates = in_place(["/etc/ssl/certs/ca-certificates.crt"])
            write_layout("base", libraries(purser) | certificates, [])
        case ["box", purser]:
            write_layout("box", box(Path(purser)), [])
        case _:
            sys.exit(__doc__)
