const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map(node => [node.id, node]));
const numberIn = field => field.value === "" ? undefined : field.valueAsNumber;
const copyOf = template => template.content.firstElementChild.cloneNode(true);
const randomNumbers = count => crypto.getRandomValues(new Uint32Array(count));

let turns = [];  // each has its `node`, its `question`, and the `answer` so far
let running = null;  // the AbortController of the answer under way

// The server

class KeyError extends Error {}

async function call(path, options = {}) {
  const headers = {"Content-Type": "application/json"};
  const key = ui.key.value.trim();
  if (/[^ -~]/.test(key)) throw new KeyError("An API key holds only printable ASCII; type it again.");
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, {...options, headers}).catch(() => {
    throw new Error("The server cannot be reached; check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The server refused this API key." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error("The connection ended before the answer did.");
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

// The API key

let keyChecks = 0, keyTimer = 0;

function showKeyStatus(text, isGood) {
  ui.locked.hidden = false;
  ui.keyStatus.textContent = text;
  ui.keyStatus.className = isGood ? "good" : "bad";
  ui.key.ariaInvalid = String(!isGood);
}

async function checkKey() {
  const check = ++keyChecks;
  const outcome = await call("v1/models").then(response => response.json()).catch(error => error);
  if (check !== keyChecks) return;  // the key has changed since
  ui.notice.hidden = !(outcome instanceof Error) || outcome instanceof KeyError;
  if (outcome instanceof KeyError) {
    const isFirst = ui.locked.hidden;
    showKeyStatus(outcome.message, false);
    if (isFirst && !ui.message.value) ui.key.focus();
  } else if (outcome instanceof Error) {
    ui.notice.textContent = outcome.message;
  } else {
    ui.model.textContent = outcome.data[0].id;
    if (!ui.locked.hidden) showKeyStatus("The key is accepted.", true);
  }
}

// One run of a request

let scrolling = 0;
function keepFollowing() {
  if (scrolling) return;  // measuring lays the whole text out, so it is done once a frame
  const box = ui.scroller, following = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  scrolling = requestAnimationFrame(() => {
    scrolling = 0;
    if (following) box.scrollTop = box.scrollHeight;
  });
}

function spanFor({kind, text}, isThought) {
  const span = document.createElement("span");
  span.className = isThought ? `${kind} thought` : kind;
  span.textContent = kind === "rejected" ? text.replaceAll("\n", "\\n") : text;
  if (kind === "rejected") span.role = "deletion";
  return span;
}

// The first token comes with the prefill, so it counts for neither rate.
const rate = stats => (stats.completion_tokens - 1) / stats.decode_seconds;

function figures({stats, finish_reason}, sampled) {
  const count = stats.completion_tokens;
  const cut = finish_reason === "length" ? " (cut off)" : "";
  return [
    `${count} token${count === 1 ? "" : "s"}${cut}`,
    stats.target_calls && `${rate(stats).toFixed(1)} tokens/s`,
    stats.drafted && `${stats.accepted} of ${stats.drafted} drafts accepted`,
    stats.target_calls && `${((count - 1) / stats.target_calls).toFixed(2)} tokens per pass`,
    `prompt read in ${stats.prefill_seconds.toFixed(2)} s`,
    sampled && `seed ${stats.seed}`,
  ].filter(Boolean).join(" · ");
}

// Streams an answer into the turn. The first run of an attempt gives the turn's answer, and
// replaces what an earlier attempt left only once it has text of its own.
async function run(turn, request, {title = "", isFirst = true} = {}) {
  const runs = turn.node.querySelector(".runs"), section = copyOf(ui.runTemplate);
  const [heading, answer, status] = section.children, {signal} = running;
  const earlier = isFirst ? [...runs.children] : [];
  const result = {text: "", content: "", stats: null};
  heading.textContent = title;
  heading.hidden = !title;
  status.textContent = "Reading the prompt…";
  keepFollowing();
  runs.append(section);
  try {
    const path = request.messages ? "v1/chat/completions" : "v1/completions";
    const body = JSON.stringify({...request, stream: true, trace: true, stats: true});
    let isThought = false;
    for await (const {choices: [choice]} of events(await call(path, {method: "POST", body, signal}))) {
      if (!choice) continue;
      keepFollowing();
      earlier.splice(0).forEach(node => node.remove());
      const content = choice.delta?.content ?? choice.text ?? "";
      isThought = !content && (isThought || Boolean(choice.delta?.reasoning_content));
      result.content += content;
      if (isFirst) turn.answer = result.content;
      for (const piece of choice.trace ?? []) {
        answer.append(spanFor(piece, isThought));
        if (piece.kind !== "rejected") result.text += piece.text;
      }
      result.stats = choice.stats ?? result.stats;
      status.textContent = choice.stats ? figures(choice, request.temperature > 0) : "Writing…";
    }
    return result;
  } catch (error) {
    status.textContent = signal.aborted ? "Stopped." : "Unfinished.";
    if (!answer.hasChildNodes() && (earlier.length || !signal.aborted)) section.remove();
    throw error;
  }
}

// The comparison

// A new salt keeps each run out of the other's cache. Speculation goes first, so that no drafter
// can have learned the answer, and plain decoding has nothing else to gain from going second.
async function compare(turn, request) {
  const cold = () => ({...request, cache_salt: randomNumbers(4).join("-")});
  request.seed ??= randomNumbers(1)[0];
  const on = await run(turn, {...cold(), speculate: true}, {title: "Speculation on"});
  const off = await run(turn, {...cold(), speculate: false}, {title: "Speculation off", isFirst: false});
  const verdict = turn.node.querySelector(".verdict"), same = on.text === off.text;
  verdict.textContent = `${speeds(on.stats, off.stats)}\n${same ? "The texts are identical." : fork(on.text, off.text)}`;
  verdict.className = `verdict ${same ? "good" : "bad"}`;
  verdict.hidden = false;
}

function speeds(on, off) {
  if (!on.target_calls || !off.target_calls) return "The answer is too short to time.";
  const total = stats => stats.prefill_seconds + stats.decode_seconds;
  const gain = rate(on) / rate(off);
  return [
    `${rate(on).toFixed(1)} tokens/s with speculation and ${rate(off).toFixed(1)} without:`,
    `${gain.toFixed(2)}× as fast${gain < 0.995 ? " (slower)" : ""},`,
    `${(total(off) / total(on)).toFixed(2)}× with the prompt.`,
    !on.drafted && "Nothing was drafted.",
  ].filter(Boolean).join(" ");
}

function fork(...texts) {
  const [on, off] = texts.map(text => [...text]);
  let at = 0;
  while (on[at] === off[at]) at++;
  const rest = text => at < text.length ? JSON.stringify(text.slice(at, at + 30).join("")) : "the end";
  return `THE TEXTS DIFFER after ${at} characters: ${rest(on)} with speculation, ${rest(off)} without.`;
}

// The conversation

function requestFor(turn) {
  const request = {
    max_tokens: numberIn(ui.tokens),
    temperature: numberIn(ui.temperature),
    seed: numberIn(ui.seed),
    speculate: ui.speculate.checked,
  };
  if (ui.raw.checked) return {...request, prompt: turn.question};
  const messages = ui.system.value.trim() ? [{role: "system", content: ui.system.value}] : [];
  for (const {question, answer} of turns.filter(other => other !== turn && other.answer)) {
    messages.push({role: "user", content: question}, {role: "assistant", content: answer});
  }
  return {...request, messages: [...messages, {role: "user", content: turn.question}]};
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("button");
  running = controller;
  ui.send.hidden = ui.compare.hidden = Boolean(controller);
  ui.stop.hidden = !controller;
  ui.turns.ariaBusy = String(Boolean(controller));
  // The button may just have gone. On a phone, though, this would bring up the keyboard.
  if (hadFocus && !hasTouchKeyboard()) ui.message.focus();
}

async function attempt(turn) {
  const part = name => turn.node.querySelector(`.${name}`), controller = new AbortController();
  setRunning(controller);
  for (const button of ui.turns.querySelectorAll(".retry")) button.hidden = true;
  part("error").hidden = part("verdict").hidden = true;
  ui.spoken.textContent = "";
  try {
    await (turn.isComparison ? compare : run)(turn, requestFor(turn));
    ui.spoken.textContent = turn.isComparison ? part("verdict").textContent : turn.answer;
  } catch (error) {
    keepFollowing();
    part("retry").hidden = false;
    part("error").textContent = error.message;
    part("error").hidden = controller.signal.aborted;
    if (error instanceof KeyError) {
      showKeyStatus(error.message, false);
      ui.key.focus();
    }
  }
  setRunning(null);
}

function addTurn(question, isComparison) {
  const turn = {node: copyOf(ui.turnTemplate), question, answer: "", isComparison};
  turn.node.querySelector(".question").textContent = question;
  turn.node.querySelector(".retry").addEventListener("click", () => {
    if (!running && optionsAreValid()) attempt(turn);
  });
  turns.push(turn);
  ui.turns.append(turn.node);
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
  return turn;
}

const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;
const optionsAreValid = () => [ui.tokens, ui.temperature, ui.seed].every(field => field.reportValidity());

ui.form.addEventListener("submit", event => {
  event.preventDefault();
  if (running) return;
  const turn = addTurn(ui.message.value, event.submitter === ui.compare);
  ui.message.value = "";
  attempt(turn);
});
ui.message.addEventListener("keydown", event => {
  const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || hasTouchKeyboard());
  if (event.key === "Enter" && sends && !event.isComposing) {
    event.preventDefault();
    ui.form.requestSubmit();
  }
});
ui.restart.addEventListener("click", () => {
  running?.abort();
  turns = [];
  ui.turns.replaceChildren();
  ui.message.focus();
});
ui.stop.addEventListener("click", () => running?.abort());
document.addEventListener("keydown", event => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
// The browser can point at a bad value only in a field that is visible.
ui.options.addEventListener("invalid", () => { ui.options.open = true; }, {capture: true});
ui.raw.addEventListener("change", () => { ui.system.disabled = ui.raw.checked; });
ui.marks.addEventListener("change", () => ui.turns.classList.toggle("unmarked", !ui.marks.checked));
ui.key.addEventListener("input", () => {
  clearTimeout(keyTimer);
  keyTimer = setTimeout(checkKey, 300);
});
ui.locked.addEventListener("submit", event => {
  event.preventDefault();
  checkKey();
});

checkKey();
