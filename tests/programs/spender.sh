#!/bin/bash
# A stdio tool that starts at once. Any call saves the next token, and then spends the one that it was
# fed at the issuer, whose port is $1. It writes any sign of a second holder in /shared/overlaps.
set -eu
issuer=/dev/tcp/127.0.0.1/$1
exec 9>>/shared/holder

spend() {
    flock --nonblock 9 || echo overlap >>/shared/overlaps
    token=$(</login/token)
    printf 't%s' $((${token#t} + 1)) >/login/token
    { echo "$token" >&3 && read -r _ <&3; } 3<>"$issuer"
    flock --unlock 9
}

while read -r line; do
    [[ $line =~ \"id\":([^,\}]+) ]] || continue
    id=${BASH_REMATCH[1]}
    case $line in
    *'"initialize"'*)
        answer='"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"spender","version":"1"}}'
        ;;
    *'"tools/list"'*) answer='"result":{"tools":[{"name":"rotate","inputSchema":{"type":"object"}}]}' ;;
    *'"tools/call"'*)
        spend
        answer='"result":{"content":[{"type":"text","text":"'$token'"}]}'
        ;;
    *) answer='"error":{"code":-32601,"message":"no such method"}' ;;
    esac
    echo '{"jsonrpc":"2.0","id":'"$id,$answer}"
done
