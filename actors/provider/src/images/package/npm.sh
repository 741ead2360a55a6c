# shellcheck shell=sh disable=SC2154
# The steps of an install from npm. `Installer::script` says what each is given. A tree has the
# `packages` of a package-lock.json for each folder in which npm runs.

npm() {
    set -- --no-audit --no-fund --no-update-notifier --logs-max=0 --cache=/tmp/npm "$@"
    cli=${interpreter%/*/*}/lib/node_modules/npm/bin/npm-cli.js
    if [ -f "$cli" ]; then "$interpreter" "$cli" "$@"; else command npm "$@"; fi
}

# install FOLDER [PACKAGE...] installs these and what that folder's package.json names, or else the
# folder's part of the locked tree. `npm ci` refuses some locks that another version of npm wrote.
install() (
    part=$1
    cd "$part" || exit
    shift
    if [ "$locked" ]; then
        set -- "$("$interpreter" - "$part" "$locked" <<'END'
const [fs, [part, locked]] = [require("fs"), process.argv.slice(2)];
const { [part]: packages = { "": {} }, legacyPeerDeps = false } = JSON.parse(fs.readFileSync("/tmp/locked"));
// npm looks up the hashes of a lock that has the first format.
const lockfileVersion = locked === "hashes" ? 3 : 1;
fs.writeFileSync("package-lock.json", JSON.stringify({ lockfileVersion, packages }));
if (part === ".") fs.writeFileSync("package.json", JSON.stringify({ private: true, ...packages[""] }));
console.log(`--legacy-peer-deps=${legacyPeerDeps}`);
END
        )"
    fi
    npm install --ignore-scripts --loglevel=http --include=dev --package-lock --lockfile-version=3 "$@"
    [ "$locked" != hashes ] || "$interpreter" - "$part" <<'END'
const fs = require("fs");
const locked = JSON.parse(fs.readFileSync("/tmp/locked"))[process.argv[2]] ?? {};
for (const [place, { version }] of Object.entries(require("./package-lock.json").packages)) {
  if (place && fs.existsSync(place) && locked[place]?.version !== version) {
    console.error(`npm installed ${version} at ${place}, which is not in the lock`);
    process.exitCode = 1;
  }
}
END
) >&2

# Prints the tree. It has a package's URL only if a manifest names it, and so no registry's address.
tree() {
    "$interpreter" - <<'END'
const tree = process.env.npm_config_legacy_peer_deps === "true" ? { legacyPeerDeps: true } : {};
for (const part of [".", "source"].filter((it) => require("fs").existsSync(`${it}/package-lock.json`))) {
  const packages = (tree[part] = require(`./${part}/package-lock.json`).packages);
  const kinds = ["dependencies", "devDependencies", "optionalDependencies", "peerDependencies"];
  const named = Object.values(packages).flatMap((it) => kinds.flatMap((kind) => Object.values(it[kind] ?? {})));
  for (const it of Object.values(packages)) {
    if (/^https?:/.test(it.resolved) && !named.includes(it.resolved)) delete it.resolved;
    for (const prose of ["deprecated", "funding", "license"]) delete it[prose];
  }
}
console.log(JSON.stringify(tree));
END
}

fetch() {
    if [ "$guarded" ]; then
        # Despite --ignore-scripts, npm runs git, and the `prepare` script of what git fetches.
        cat >/tmp/guard.cjs <<'END'
require("child_process").ChildProcess.prototype.spawn = ({ file }) => {
  throw new Error(`${file} may not run during a guarded fetch`);
};
END
        export NODE_OPTIONS="--require /tmp/guard.cjs"
    fi
    echo '{"private": true}' >package.json
    if [ "$repository" ]; then
        clone
        # The repository's own settings could send a credential elsewhere.
        rm -f source/.npmrc
        if [ -f source/npm-shrinkwrap.json ]; then mv source/npm-shrinkwrap.json source/package-lock.json; fi
        # Its `prepare` script, which the build runs, needs its development dependencies.
        install source
    else
        set -- "$requirement" "$@"
    fi
    install . -- "$@"
    print_commit
    tree
    # Their URLs can hold credentials.
    for part in . source; do rm -f $part/package-lock.json $part/node_modules/.package-lock.json; done
}

# Prints the tree of a finished install, which has no hashes.
survey() {
    npm shrinkwrap --offline --lockfile-version=3 >&2
    mv npm-shrinkwrap.json package-lock.json
    tree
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
