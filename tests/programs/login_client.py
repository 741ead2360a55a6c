"""An agent's command that keeps its login in $LOGIN_FILE as Claude Code does, and saves it by rename.

Each line of its message is one of these, and prints a line:

    use             calls the API at $ISSUER, and after a 401 refreshes and calls again
    refresh [JSON]  refreshes, with these fields added to the request
    login CODE      logs in as CODE
    logout          revokes its login, and deletes the file
    show            prints the file
    sleep SECONDS
"""

import json
import os
import socket
import sys
import time

FILE = os.environ["LOGIN_FILE"]
HOST = os.environ["ISSUER"]


# http.client takes longer to import than all the rest of a message.
def post(path, fields, token=""):
    body = json.dumps(fields)
    name, port = HOST.split(":")
    with socket.create_connection((name.encode(), int(port))) as server:
        head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
        bearer = f"Authorization: Bearer {token}\r\n" if token else ""
        server.sendall(
            f"{head}{bearer}Content-Type: application/json\r\n\r\n{body}".encode()
        )
        head, _, answer = server.makefile("rb").read().decode().partition("\r\n\r\n")
    return int(head.split()[1]), answer


def load():
    with open(FILE) as file:
        return json.load(file)["oauth"]


def grant(fields):
    status, answer = post("/oauth/token", {"client_id": "client"} | fields)
    if status == 200:
        tokens = json.loads(answer)
        login = {
            "accessToken": tokens["access_token"],
            "refreshToken": tokens["refresh_token"],
            "expiresAt": int((time.time() + tokens["expires_in"]) * 1000),
            "scopes": ["read", "write"],
        }
        temporary = f"{FILE}.{os.urandom(8).hex()}"
        with open(temporary, "w") as file:
            json.dump({"oauth": login, "plan": "max"}, file)
        os.rename(temporary, FILE)
    return status, answer


def refresh(fields=""):
    usual = {"grant_type": "refresh_token", "refresh_token": load()["refreshToken"]}
    return grant(
        usual | json.loads(fields.replace("REFRESH", usual["refresh_token"]) or "{}")
    )


def use(_):
    called = post("/api", {}, load()["accessToken"])
    if called[0] == 401 and (called := refresh())[0] == 200:
        called = post("/api", {}, load()["accessToken"])
    return called


def logout(_):
    answer = post(
        "/oauth/revoke", {"token": load()["refreshToken"]}, load()["accessToken"]
    )
    os.remove(FILE)
    return answer


def show(_):
    with open(FILE) as file:
        return [file.read()]


COMMANDS = {
    "use": use,
    "refresh": refresh,
    "login": lambda code: grant({"grant_type": "authorization_code", "code": code}),
    "logout": logout,
    "show": show,
    "sleep": lambda seconds: time.sleep(float(seconds)) or ["slept"],
}
for line in sys.stdin:
    command, _, argument = line.strip().partition(" ")
    print(*COMMANDS[command](argument), flush=True)
