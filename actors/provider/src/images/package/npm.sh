# shellcheck shell=sh disable=SC2154
# The two steps of an install from npm. Each runs in the package's folder, and is given $name,
# $requirement, $interpreter and $guarded, which is set when the settings hold a credential.
# Its arguments are the other packages to install.

npm() {
    set -- --no-audit --no-fund --no-update-notifier --logs-max=0 --cache=/tmp/npm "$@"
    cli=${interpreter%/*/*}/lib/node_modules/npm/bin/npm-cli.js
    if [ -f "$cli" ]; then "$interpreter" "$cli" "$@"; else command npm "$@"; fi
}

fetch() {
    if [ "$guarded" ]; then
        # Despite --ignore-scripts, npm runs git, and the `prepare` script of what git fetches.
        cat >/tmp/guard.cjs <<'END'
require("child_process").ChildProcess.prototype.spawn = ({ file }) => {
  throw new Error(`${file} may not run while registry credentials are at hand`);
};
END
        export NODE_OPTIONS="--require /tmp/guard.cjs"
    fi
    echo '{"private": true}' >package.json
    if [ "$repository" ]; then
        clone
        # The repository's own settings could send a credential elsewhere.
        rm -f source/.npmrc
        # Its `prepare` script, which the build runs, needs its development dependencies.
        (cd source && npm install --ignore-scripts --include=dev --no-save) >&2
        rm -f source/node_modules/.package-lock.json
    else
        set -- "$requirement" "$@"
    fi
    if [ $# -gt 0 ]; then npm install --ignore-scripts --loglevel=http -- "$@" >&2; fi
    # Their URLs can hold credentials.
    rm -f package-lock.json node_modules/.package-lock.json
}

# `npm install` leaves out an optional dependency that does not build, and `npm rebuild` fails.
rebuild_without_failed_options() {
    npm query .optional |
        "$interpreter" -e 'for (const it of JSON.parse(fs.readFileSync(0))) console.log(it.location)' >/tmp/optional
    dropped=
    while read -r folder; do
        npm rebuild --foreground-scripts -- "./$folder" </dev/null || { rm -rf "$folder" && dropped=yes; }
    done </tmp/optional
    [ "$dropped" ] && npm rebuild --foreground-scripts
}

build() {
    if [ "$repository" ]; then
        name=$("$interpreter" -p 'require("./source/package.json").name')
        mkdir -p "$(dirname "node_modules/$name")"
        # npm runs the `prepare` script of a linked package, and then links its executables.
        ln -sr source "node_modules/$name"
    fi
    # With Node's own headers at hand, node-gyp need not download them.
    if [ -f "${interpreter%/*/*}/include/node/node.h" ]; then
        export npm_config_nodedir="${interpreter%/*/*}"
    fi
    npm rebuild --foreground-scripts >&2 || rebuild_without_failed_options >&2
    rm -rf source/.git
    cat >arguments.cjs <<'END'
const names = process.env.PURSER_ARGUMENT_SECRETS?.split(" ") ?? [];
delete process.env.PURSER_ARGUMENT_SECRETS;
const value = (whole, name) => (names.includes(name) ? process.env[name] : whole);
process.argv = process.argv.map((word) => word.replace(/\$\{([^}]+)\}/g, value));
END
    # A container of any user can then write to its own layer over these files.
    chmod -R u+rwX,go=u .
    "$interpreter" - "$name" "${repository:+$(cat commit)}" <<'END'
const [name, commit] = process.argv.slice(2);
const { version, bin = {} } = require(`${process.cwd()}/node_modules/${name}/package.json`);
const files = typeof bin === "string" ? { [name]: bin } : bin;
const names = Object.keys(files).map((name) => name.split("/").pop());
const areAliases = new Set(Object.values(files)).size === 1;
const executables = areAliases ? names.slice(0, 1) : names;
console.log(JSON.stringify({ name, version: commit || version, executables }));
END
}

# Prints the version that `fetch` would get.
newest() {
    if [ "$repository" ]; then newest_commit; return; fi
    # A range gives a list.
    listed=$(npm view --json -- "$requirement" version)
    "$interpreter" -p '[JSON.parse(process.argv[1])].flat()
        .sort((a, b) => a.localeCompare(b, "en", { numeric: true })).at(-1)' "$listed"
}
