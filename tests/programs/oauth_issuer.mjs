// An OAuth token endpoint on loopback. It makes each next refresh token itself, revokes the old one
// when the request arrives, and answers DELAY milliseconds later. Reuse revokes the whole login.
//
//   node oauth_issuer.mjs DELAY [CERTIFICATE KEY]
//
// A token is LOGIN.COUNT, and a new login starts at 0. It prints its port, and then `issued TOKEN`
// or `reused TOKEN` for each request. /never gets no answer, and /stream an endless silent one.
// Under /slow-body, the body of an answer comes long after its head.
import { readFileSync } from "node:fs";
import http from "node:http";
import http2 from "node:http2";
import { text } from "node:stream/consumers";

const [delay, certificate, key] = process.argv.slice(2);
const counts = new Map();

async function answer(request, response) {
  if (request.url === "/never") return;
  if (request.url === "/stream") return response.writeHead(200).write(": open\n\n");
  const token = new URLSearchParams(await text(request).catch(() => "")).get("refresh_token");
  if (!token) return response.writeHead(400).end();
  const [login, count] = token.split(".");
  const isCurrent = (counts.get(login) ?? 0) === Number(count);
  counts.set(login, isCurrent ? Number(count) + 1 : NaN);
  const next = `${login}.${counts.get(login)}`;
  console.log(isCurrent ? `issued ${next}` : `reused ${token}`);
  const body = isCurrent
    ? { access_token: `access-for-${next}`, token_type: "Bearer", expires_in: 1, refresh_token: next }
    : { error: "invalid_grant" };
  const headers = { "content-type": "application/json" };
  if (request.url.startsWith("/slow-body")) {
    setTimeout(() => response.writeHead(200, headers).flushHeaders(), 200);
    return setTimeout(() => response.end(JSON.stringify(body)), 2000);
  }
  setTimeout(() => response.writeHead(isCurrent ? 200 : 400, headers).end(JSON.stringify(body)), delay);
}

const tls = certificate && { cert: readFileSync(certificate), key: readFileSync(key), allowHTTP1: true };
const server = tls ? http2.createSecureServer(tls, answer) : http.createServer(answer);
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.on("end", () => process.exit()).resume();
