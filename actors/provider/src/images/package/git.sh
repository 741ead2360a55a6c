# shellcheck shell=sh disable=SC2154
# For a package from git, which has $repository, $reference and $folder.

use_git() {
    export GIT_TERMINAL_PROMPT=0 GIT_ALLOW_PROTOCOL=http:https
}

# Checks it out in `source`, and writes its commit to `commit`. This runs none of its code.
clone() {
    use_git
    git clone --quiet --no-checkout -- "$repository" source
    git -C source checkout --quiet "$reference" --
    git -C source submodule --quiet update --init --recursive
    git -C source rev-parse HEAD >commit
} >&2

# For a package from a registry, the line is empty.
print_commit() {
    if [ "$repository" ]; then cat commit; else echo; fi
}

# Prints the commit that $reference names. An annotated tag's commit is listed after the tag.
newest_commit() {
    use_git
    listed=$(git ls-remote -- "$repository" "$reference" "$reference^{}")
    echo "$listed" | while read -r commit full; do
        case ${full%'^{}'} in
        "$reference" | "refs/heads/$reference" | "refs/tags/$reference") echo "$commit" ;;
        esac
    done | tail -n 1
}
