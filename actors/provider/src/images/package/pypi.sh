# shellcheck shell=sh disable=SC2154
# The two steps of an install from PyPI. Each runs in the package's folder, and is given $name,
# $requirement, $interpreter and $guarded, which is set when the settings hold a credential.
# Its arguments are the other packages to install. $UV is the path of uv, if uv is to be used.

export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_NO_INPUT=1 PIP_PROGRESS_BAR=off
export UV_CACHE_DIR=/tmp/uv UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never

# Despite --only-binary, pip builds a dependency that is given as a URL.
guarded_pip() {
    bin/python - "$@" --only-binary :all: <<'END'
import runpy, sys

def guard(event: str, _: object) -> None:
    if event == "subprocess.Popen":
        raise PermissionError("nothing may run while registry credentials are at hand")

sys.addaudithook(guard)
runpy.run_module("pip", run_name="__main__", alter_sys=True)
END
}

fetch() {
    if [ "$repository" ]; then
        clone
        requirement=$(realpath "source/$folder")
    fi
    if [ "${UV-}" ]; then
        "$UV" venv --quiet --python "$interpreter" --allow-existing .
        "$UV" pip install --python bin/python ${guarded:+--no-build} "$requirement" "$@"
        if [ "$repository" ]; then
            own=$(grep -lF "\"file://$requirement\"" lib/*/site-packages/*/direct_url.json)
            basename "${own%/*}" >distribution
        fi
        # They name where each file came from.
        rm -f lib/*/site-packages/*.dist-info/direct_url.json
        return
    fi
    "$interpreter" -m venv .
    if [ "$repository" ]; then
        bin/python -m pip wheel --no-deps --wheel-dir wheels "$requirement"
        requirement=$(echo wheels/*.whl)
        basename "$requirement" >distribution
    fi
    # This only downloads, since an installed wheel can run code in each Python that starts.
    set -- wheel --wheel-dir wheels --prefer-binary "$requirement" "$@"
    if [ "$guarded" ]; then guarded_pip "$@"; else bin/python -m pip "$@"; fi
} >&2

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
