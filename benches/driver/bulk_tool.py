"""A stdio tool that makes SIZE of whatever KIND names. Its arguments are KIND and SIZE."""

import re
import sys

KIND, SIZE = sys.argv[1], int(sys.argv[2])
# As long as a real tool's.
PROPERTIES = ",".join(f'"p{it}":{{"type":"string","description":"A value"}}' for it in range(8))
DESCRIPTION = f'"description":"{"x" * 300}","inputSchema":{{"type":"object","properties":{{{PROPERTIES}}}}}'


def result(line: str) -> str:
    if '"initialize"' in line:
        return '"protocolVersion":"2025-06-18","capabilities":{"tools":{}}'
    if '"tools/list"' in line:
        names = range(SIZE if KIND in ("items", "described") else 1)
        rest = DESCRIPTION if KIND == "described" else '"inputSchema":{"type":"object"}'
        tools = (f'{{"name":"{name}",{rest}}}' for name in names)
        return f'"tools":[{",".join(tools)}]'
    members = ['"content":[]']
    if KIND == "bytes":
        members.append(f'"x":"{"x" * SIZE}"')
    elif KIND == "levels":
        members.append(f'"x":{"[" * SIZE}{"]" * SIZE}')
    elif KIND == "members":
        members += (f'"{name}":0' for name in range(SIZE))
    elif KIND == "lines":
        print("a line of output\n" * SIZE, end="the last\n", file=sys.stderr, flush=True)
    return ",".join(members)


def main() -> None:
    for line in sys.stdin:
        if found := re.search(r'"id":([^,}]+)', line):
            print(f'{{"jsonrpc":"2.0","id":{found[1]},"result":{{{result(line)}}}}}', flush=True)


if __name__ == "__main__":
    main()
