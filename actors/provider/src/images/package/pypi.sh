# shellcheck shell=sh disable=SC2154
# The steps of an install from PyPI. `Installer::script` says what each is given. $UV is the path of
# uv, if uv is to be used. A tree is a list of requirements, one on each line.

export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_NO_INPUT=1 PIP_PROGRESS_BAR=off
# Without this, pip 23.0 builds no wheel from a bare setup.py.
export PIP_USE_PEP517=1
export UV_CACHE_DIR=/tmp/uv UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never

# Despite --only-binary, pip builds a dependency that is given as a URL.
pip() {
    [ "$guarded" ] || { bin/python -m pip "$@"; return; }
    bin/python - "$@" --only-binary :all: <<'END'
import runpy, sys

def guard(event: str, _: object) -> None:
    if event == "subprocess.Popen":
        raise PermissionError("nothing may run during a guarded fetch")

sys.addaudithook(guard)
runpy.run_module("pip", run_name="__main__", alter_sys=True)
END
}

# Runs an installer's command on the requirements in /tmp/tree. One from git can have no hash.
with_tree() {
    if grep -e ' --hash=' /tmp/tree >/tmp/part; then "$@" --no-deps --require-hashes -r /tmp/part; fi
    if grep -ve ' --hash=' /tmp/tree >/tmp/part; then "$@" --no-deps -r /tmp/part; fi
}

fetch_with_uv() {
    "$UV" venv --quiet --python "$interpreter" --allow-existing .
    if [ "$locked" != hashes ]; then
        printf '%s\n' "$requirement" "$@" >/tmp/wanted
        "$UV" pip compile --python bin/python ${guarded:+--no-build} --generate-hashes \
            --no-header --no-annotate --constraint /tmp/versions /tmp/wanted >/tmp/compiled
        # This joins continued lines, and drops options and the repository's own package.
        sed -e :a -e '/\\$/{N;s/ *\\\n */ /;ba' -e '}' -e 's/^-e //' /tmp/compiled |
            awk -v own="$requirement" '/^[^-# ]/ && $NF != own && $NF != "file://" own' >/tmp/tree
    fi
    set -- "$UV" pip install --python bin/python ${guarded:+--no-build}
    with_tree "$@"
    if [ "$repository" ]; then
        "$@" --no-deps "$requirement"
        own=$(grep -lF "\"file://$requirement\"" lib/*/site-packages/*/direct_url.json)
        basename "${own%/*}" >distribution
    fi
    # They name where each file came from.
    rm -f lib/*/site-packages/*.dist-info/direct_url.json
}

# This only downloads, since an installed wheel can run code in each Python that starts.
fetch_with_pip() {
    "$interpreter" -m venv .
    own=
    if [ "$repository" ]; then
        pip wheel --no-deps --wheel-dir wheels "$requirement"
        requirement=$(echo wheels/*.whl)
        own=$(basename "$requirement" | tee distribution)
    fi
    if [ "$locked" = hashes ]; then
        with_tree pip wheel --wheel-dir wheels --prefer-binary
        return
    fi
    pip wheel --wheel-dir wheels --prefer-binary --log /tmp/log --constraint /tmp/versions "$requirement" "$@"
    # Only the log says which wheels pip built, and from what. Its --report needs pip 22.2.
    bin/python - "$own" >/tmp/tree <<'END'
import hashlib, pathlib, re, subprocess, sys, tempfile

plain = lambda name: re.sub(r"[-_.]+", "-", name).lower()
log = pathlib.Path("/tmp/log").read_text(errors="replace")
urls = {plain(name): url for name, url in re.findall(r"Collecting ([\w.-]+)(?:\[\S*\])? ?@ (\S+)", log)}
built = {plain(name) for name in re.findall(r"Created wheel for (\S+):", log)}
commits = dict(re.findall(r"Resolved \w+://(?:\S*@)?(\S+) to commit (\w+)", log))
for file in sorted(it for it in pathlib.Path("wheels").iterdir() if it.name != sys.argv[1]):
    name, version = plain(file.name.split("-")[0]), file.name.split("-")[1]
    line = f"{name} @ {urls[name]}" if name in urls else f"{name}=={version}"
    if git := re.fullmatch(r"(git\+\w+://)(?:[^/]*@)?([^@#]*)[^#]*(.*)", urls.get(name, "")):
        print(f"{name} @ {git[1]}{git[2]}@{commits[git[2]]}{git[3]}")
        continue
    if name in built:
        folder = pathlib.Path(tempfile.mkdtemp())
        download = ["-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, line]
        subprocess.run([sys.executable, *download], stdout=sys.stderr, check=True)
        [file] = folder.iterdir()
    print(f"{line} --hash=sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}")
END
}

fetch() {
    if [ "$repository" ]; then
        clone
        requirement=$(realpath "source/$folder")
    fi
    cp /tmp/locked /tmp/tree
    sed -n 's/^\([^ ]*==[^ ]*\).*/\1/p' /tmp/locked >/tmp/versions
    if [ "${UV-}" ]; then fetch_with_uv "$@"; else fetch_with_pip "$@"; fi >&2
    print_commit
    cat /tmp/tree
}

# Prints the tree of a finished install, which has no hashes.
survey() {
    "$interpreter" -IS - lib/*/site-packages <<'END'
import importlib.metadata, sys

for it in sorted(importlib.metadata.distributions(path=sys.argv[1:]), key=lambda it: it.name):
    print(f"{it.name}=={it.version}")
END
}

build() {
    if [ "$repository" ]; then
        name=$(cut -d- -f1 distribution)
        rm -rf source distribution
    fi
    if [ -d wheels ]; then
        PIP_CONFIG_FILE=/dev/null bin/python -m pip install --quiet --no-index --no-deps \
            --no-compile wheels/*.whl >&2
        rm -r wheels
    fi
    site=$(echo lib/*/site-packages)
    echo "import _purser_arguments" >"$site/_purser_arguments.pth"
    cat >"$site/_purser_arguments.py" <<'END'
import os, sys

if names := os.environ.pop("PURSER_ARGUMENT_SECRETS", "").split():
    import re

    value = lambda found: os.environ[found[1]] if found[1] in names else found[0]
    sys.argv[1:] = [re.sub(r"\$\{([^}]+)\}", value, word) for word in sys.argv[1:]]
END
    # What is compiled later ends with its container. Packages often hold files that do not compile.
    bin/python -m compileall -qq -j 2 "$PWD/lib" >&2 || true
    # A container of any user can then write to its own layer over these files.
    chmod -R u+rwX,go=u .
    PYTHONPATH=$site "$interpreter" -S - "$name" "${repository:+$(cat commit)}" <<'END'
import importlib.metadata, json, os, sys

package = importlib.metadata.distribution(sys.argv[1])
record = package.read_text("RECORD").splitlines()
programs = [os.path.basename(row.split(",")[0]) for row in record if row.startswith("../../../bin/")]
programs = [program for program in programs if not program.endswith(".pyc")]
print(json.dumps({"name": sys.argv[1], "version": sys.argv[2] or package.version, "executables": programs}))
END
}

# Prints the newest version that this Python can run.
newest() {
    if [ "$repository" ]; then newest_commit; return; fi
    if [ "${UV-}" ]; then
        echo "$requirement" >wanted
        "$UV" pip compile --quiet --python "$interpreter" ${guarded:+--no-build} --no-deps \
            --no-header --no-annotate wanted >listed
        sed -n 's/^[^ ]*==\([^ ]*\).*/\1/p' listed
    else
        if ! "$interpreter" -c 'import pip' 2>/dev/null; then
            "$interpreter" -m venv . >&2
            interpreter=bin/python
        fi
        "$interpreter" -m pip index versions "$name" >listed
        sed -n '1s/.*(\(.*\))$/\1/p' listed
    fi
}
