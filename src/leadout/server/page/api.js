// Calls to the server. This file, answer.js and chat.js are served as one script, in that order.

const ui = Object.fromEntries([...document.querySelectorAll("body [id]")].map(node => [node.id, node]));

class KeyError extends Error {}
class ConnectionError extends Error {}

// A GET, or with a body a POST. Its errors are fit to show.
async function call(path, body, signal) {
  const headers = {"Content-Type": "application/json"};
  const key = ui.key.value.trim();
  if (/[^ -~]/.test(key)) throw new KeyError("An API key holds only printable ASCII; type it again.");
  if (key) headers.Authorization = `Bearer ${key}`;
  const options = {method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal};
  const response = await fetch(path, options).catch(() => {
    throw new ConnectionError("The server cannot be reached; check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The server refused this API key." : "This server needs its API key.");
  }
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new ConnectionError("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line.startsWith("data: [DONE]")) return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
    // A fast stream always has more to read, and would leave no time for a click on Stop.
    if (!document.hidden) await new Promise(resolve => setTimeout(resolve));
  }
}

