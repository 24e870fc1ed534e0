// Calls to the node that served the page. Paths are relative, so a proxy may serve it under a prefix.

import { currentToken, replaceToken } from "./token.js";

const POLL_TIMEOUT_MS = 8000;
const CUT_OFF = "The connection to this node broke in mid-answer.";

/** `options` is called for each try, since time spent typing a token must not count as a time-out. */
async function call(path, options) {
  for (;;) {
    const token = currentToken();
    const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(path, { headers, cache: "no-store", ...options() }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("This node doesn't answer.");
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    // A guest's token is good for everything else, so there is no need to ask for another.
    if ((response.status !== 401 && response.status !== 403) || body?.error?.code === "admin_required") {
      throw new Error(body?.error?.message ?? `The node answered HTTP ${response.status}.`);
    }
    await replaceToken(token);
  }
}

export const get = async (path) => (await call(path, () => ({ signal: AbortSignal.timeout(POLL_TIMEOUT_MS) }))).json();

const send = (path, body, signal) => call(path, () => ({ method: "POST", body: JSON.stringify(body), signal }));

export const post = async (path, body, signal) => (await send(path, body, signal)).json();

/** The chunks of a streamed answer. The last has its usage. */
export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true, stream_options: { include_usage: true } }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      throw signal.aborted ? error : new Error(CUT_OFF);
    });
    if (done) throw new Error(CUT_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line.startsWith("data: [DONE]")) return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
