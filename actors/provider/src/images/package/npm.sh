# shellcheck shell=sh disable=SC2154
# The two steps of an install from npm. Each runs in the package's folder, and is given $name,
# $requirement, $interpreter and $guarded, which is set when the settings hold a credential.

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
    npm install --ignore-scripts -- "$requirement" >&2
    # Their URLs can hold credentials.
    rm -f package-lock.json node_modules/.package-lock.json
}

build() {
    npm rebuild --foreground-scripts >&2
    cat >arguments.cjs <<'END'
const names = process.env.PURSER_ARGUMENT_SECRETS?.split(" ") ?? [];
delete process.env.PURSER_ARGUMENT_SECRETS;
const value = (whole, name) => (names.includes(name) ? process.env[name] : whole);
process.argv = process.argv.map((word) => word.replace(/\$\{([^}]+)\}/g, value));
END
    chmod -R u+rwX,go=u-w .
    "$interpreter" - "$name" <<'END'
const name = process.argv[2];
const { version, bin = {} } = require(`${process.cwd()}/node_modules/${name}/package.json`);
const files = typeof bin === "string" ? { [name]: bin } : bin;
const names = Object.keys(files).map((name) => name.split("/").pop());
const areAliases = new Set(Object.values(files)).size === 1;
console.log(JSON.stringify({ version, executables: areAliases ? names.slice(0, 1) : names }));
END
}
