# shellcheck shell=sh disable=SC2154
# For a package from git, which has $repository, $reference and $folder.

# Checks it out in `source`, and writes its commit to `commit`. This runs none of its code.
clone() {
    export GIT_TERMINAL_PROMPT=0 GIT_ALLOW_PROTOCOL=http:https
    if [ "${SSL_CERT_FILE-}" ]; then export GIT_SSL_CAINFO="$SSL_CERT_FILE"; fi
    git clone --quiet --no-checkout -- "$repository" source
    git -C source checkout --quiet "$reference" --
    git -C source submodule --quiet update --init --recursive
    git -C source rev-parse HEAD >commit
} >&2
