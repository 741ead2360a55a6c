// An API that wants a key. It prints its ports, and then each request as a line of JSON.
//
//   node api_server.mjs KEY [ADDRESS PORT]    with cert.pem and key.pem in the working folder
import crypto from "node:crypto";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import http2 from "node:http2";
import https from "node:https";
import zlib from "node:zlib";

const [key, address = "127.0.0.1", port = 0] = process.argv.slice(2);
const tls = { cert: fs.readFileSync("cert.pem"), key: fs.readFileSync("key.pem") };
const sha256 = (data) => crypto.createHash("sha256").update(data).digest("hex");
const hmac = (secret, text) => crypto.createHmac("sha256", secret).update(text).digest();
const escape = (text) =>
  encodeURIComponent(text).replace(/[!'()*]/g, (c) => `%${c.charCodeAt(0).toString(16).toUpperCase()}`);
const streams = [];

function isSigned({ method, url, headers }, body) {
  const fields = /Credential=(\w+)\/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)/;
  const [, , scope, names, signature] = fields.exec(headers.authorization);
  const [path, query] = url.split("?");
  const pairs = [...new URLSearchParams(query)].map((pair) => pair.map(escape).join("="));
  const value = (name) => headers[name] ?? headers[":authority"];
  const request = [
    method,
    scope.includes("/s3/") ? path : path.split("/").map(escape).join("/"),
    pairs.sort().join("&"),
    names.split(";").map((name) => `${name}:${value(name)}\n`).join(""),
    names,
    headers["x-amz-content-sha256"] ?? sha256(body),
  ];
  const text = ["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, sha256(request.join("\n"))];
  return hmac(scope.split("/").reduce(hmac, `AWS4${key}`), text.join("\n")).toString("hex") === signature;
}

function hasKey(request, body) {
  const [scheme, given] = (request.headers.authorization ?? "").split(" ");
  if (scheme === "AWS4-HMAC-SHA256") return isSigned(request, body);
  if (scheme === "Basic") return atob(given).endsWith(`:${key}`);
  return given === key;
}

function record({ method, url, httpVersion, headers, trailers }, body) {
  console.log(JSON.stringify({ method, url, httpVersion, headers, trailers, body: `${body}` }));
}

async function answer(request, response) {
  const pieces = [];
  request.on("data", (piece) => pieces.push(piece));
  await once(request, "end");
  const body = Buffer.concat(pieces);
  const given = request.headers.authorization;
  record(request, body.length > 1000 ? sha256(body) : body);
  if (request.url === "/echo") {
    response.writeHead(200, { "x-echo": given, trailer: "x-last" });
    for (const character of given) await new Promise((sent) => response.write(character, sent));
    response.addTrailers({ "x-last": given });
    response.end();
  } else if (request.url === "/gzip") {
    response.writeHead(200, { "content-encoding": "gzip" }).end(zlib.gzipSync(given));
  } else if (request.url === "/chunk") {
    response.write(body);
    response.end();
  } else if (request.url === "/lower") {
    response.end(given.toLowerCase());
  } else if (request.headers.range) {
    const [text, tag] = request.url === "/file" ? ["a stored file", { etag: '"1"' }] : [given, {}];
    const [first, last] = request.headers.range.match(/\d+/g).map(Number);
    const part = text.slice(first, last + 1);
    const range = `bytes ${first}-${first + part.length - 1}/${text.length}`;
    response.writeHead(206, { "content-range": range, ...tag }).end(part);
  } else if (request.url === "/stream") {
    response.write("first\n");
    streams.push(response);
  } else if (request.url === "/finish") {
    streams.splice(0).forEach((stream) => stream.end("last\n"));
    response.end();
  } else if (request.url === "/mirror") {
    response.end(body);
  } else if (!hasKey(request, body)) {
    response.writeHead(401, { "www-authenticate": 'Basic realm="api"' }).end("wrong");
  } else if (request.url.startsWith("/repo/info/refs")) {
    response.writeHead(200, { "content-type": "text/plain" }).end(`${"1".repeat(40)}\trefs/heads/right\n`);
  } else if (request.url === "/repo/HEAD") {
    response.end("ref: refs/heads/right\n");
  } else {
    // An AWS SDK parses the body.
    response.end(request.headers["amz-sdk-request"] ? "" : "right");
  }
}

// Sends the key back in a WebSocket message, and after that whatever it gets.
function upgrade(request, socket) {
  record(request, "");
  const given = request.headers.authorization;
  socket.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
  socket.write(Buffer.from([0x81, given.length, ...Buffer.from(given)]));
  socket.on("error", () => {}).pipe(socket);
}

const servers = {
  h2: http2.createSecureServer({ ...tls, allowHTTP1: true }, answer).listen(port, address),
  h1: https.createServer(tls, answer).on("upgrade", upgrade).listen(0, address),
  plain: http.createServer(answer).listen(0, address),
  h2c: http2.createServer(answer).listen(0, address),
};
await Promise.all(Object.values(servers).map((server) => once(server, "listening")));
console.log(JSON.stringify(Object.fromEntries(Object.entries(servers).map(([name, it]) => [name, it.address().port]))));
