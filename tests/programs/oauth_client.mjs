// An OAuth client as SDKs write it. It reads its login once, keeps it in memory, and saves a new one
// after the issuer has answered. $ISSUER is the issuer's origin, and with $HTTP2 it speaks that.
//
//   node oauth_client.mjs once        refreshes and exits, as an agent's command
//   node oauth_client.mjs [INTERVAL]  a stdio tool, which with an interval also refreshes on a timer
import { once } from "node:events";
import { readFileSync, renameSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { json } from "node:stream/consumers";

const FILE = "/login/auth.json";
const { ISSUER, HTTP2, TOKEN_PATH = "/token" } = process.env;
const mode = process.argv[2];
let login = JSON.parse(readFileSync(FILE));
let refreshing, session;

async function post(body) {
  if (!HTTP2) return (await fetch(`${ISSUER}${TOKEN_PATH}`, { method: "POST", body })).json();
  session ??= (await import("node:http2")).connect(ISSUER);
  const request = session.request({ ":method": "POST", ":path": TOKEN_PATH }).end(body.toString());
  await once(request, "response");
  return json(request);
}

function refresh() {
  const form = { grant_type: "refresh_token", refresh_token: login.refresh_token };
  refreshing ??= post(new URLSearchParams(form))
    .then((answer) => {
      if (answer.error) throw new Error(answer.error);
      login = answer;
      writeFileSync(`${FILE}.tmp`, JSON.stringify(login));
      renameSync(`${FILE}.tmp`, FILE);
    })
    .finally(() => (refreshing = undefined));
  return refreshing;
}

function refreshLater() {
  setTimeout(() => refresh().catch(console.error).then(refreshLater), mode);
}

const streams = [];
const tools = {
  refresh,
  ping: () => {},
  open: ({ path }) => void fetch(ISSUER + path).then((stream) => streams.push(stream), console.error),
};

async function answer({ method, params }) {
  if (method === "initialize") {
    const serverInfo = { name: "oauth-client", version: "1" };
    return { result: { protocolVersion: "2025-06-18", capabilities: { tools: {} }, serverInfo } };
  }
  if (method === "tools/list") {
    return { result: { tools: Object.keys(tools).map((name) => ({ name, inputSchema: { type: "object" } })) } };
  }
  if (method !== "tools/call") return { error: { code: -32601, message: "no such method" } };
  await tools[params.name](params.arguments);
  return { result: { content: [{ type: "text", text: login.refresh_token }] } };
}

if (mode === "once") {
  await refresh();
} else {
  if (mode) refreshLater();
  createInterface(process.stdin).on("line", async (line) => {
    const request = JSON.parse(line);
    if (request.id === undefined) return;
    const reply = await answer(request).catch(({ message }) => ({ error: { code: -32603, message } }));
    console.log(JSON.stringify({ jsonrpc: "2.0", id: request.id, ...reply }));
  });
}
