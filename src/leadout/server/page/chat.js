// The conversation and its controls.

const numberIn = field => field.value === "" ? undefined : field.valueAsNumber;
const copyOf = template => template.content.firstElementChild.cloneNode(true);
const randomNumbers = count => crypto.getRandomValues(new Uint32Array(count));
const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;

let turns = [];
let previousTurns = [];  // those that New chat put aside
let running = null;  // the AbortController of the answer under way

// One answer to a turn. A comparison has two. `saved` is all that a reload needs.
class Run {
  constructor(saved) {
    this.saved = {title: "", isRaw: false, thought: [], pieces: [], content: "", status: "", ...saved};
    this.node = copyOf(ui.runTemplate);
    this.part("title").textContent = this.saved.title;
    this.part("whole").addEventListener("click", ({target}) => copyText(this.saved.content, target));
    this.view = new AnswerView(this.part("answer"));
    appendVerbatim(this.part("thought"), this.saved.thought);
    this.view.add(this.saved.pieces);
    this.show(this.saved.status);
  }

  part(name) {
    return this.node.querySelector(`.${name}`);
  }

  get text() {
    return textOf([...this.saved.thought, ...this.saved.pieces]);
  }

  // The trace covers all that the model wrote, and the content leaves out the thought. So
  // whatever comes before the first content is thought.
  add(pieces, content) {
    const {saved} = this;
    if (!saved.content) {
      extend(saved.thought, pieces);
      if (!content) return appendVerbatim(this.part("thought"), pieces);
      pieces = cutFrom(saved.thought, Math.max(0, textOf(saved.thought).lastIndexOf(content)));
      this.part("thought").replaceChildren();
      appendVerbatim(this.part("thought"), saved.thought);
    }
    saved.content += content;
    extend(saved.pieces, pieces);
    this.view.add(pieces);
  }

  render() {
    if (!this.saved.isRaw) this.view.render();
  }

  show(status) {
    this.part("figures").textContent = status;
    this.part("whole").hidden = !this.saved.content;
  }
}

// A message, and the outcome of the latest attempt to answer it.
class Turn {
  constructor({runs = [], ...saved}) {
    this.saved = {verdict: "", isSame: true, error: "", isOffline: false, isAnswered: false, ...saved};
    this.node = copyOf(ui.turnTemplate);
    this.node.classList.toggle("comparison", saved.isComparison);
    this.part("question").textContent = saved.question;
    this.part("retry").addEventListener("click", () => !running && optionsAreValid() && attempt(this));
    this.part("edit").addEventListener("click", () => takeBack(this));
    this.setRuns(runs.map(run => new Run(run)));
    this.update({});
  }

  part(name) {
    return this.node.querySelector(`.${name}`);
  }

  get answer() {
    return this.runs[0]?.saved.content ?? "";
  }

  setRuns(runs) {
    this.runs = runs;
    for (const node of [...this.part("runs").children]) {
      if (!runs.some(run => run.node === node)) node.remove();
    }
    this.part("runs").append(...runs.map(run => run.node).filter(node => !node.parentNode));
  }

  update(changes) {
    const {verdict, isSame, error, isAnswered} = Object.assign(this.saved, changes);
    this.part("verdict").textContent = verdict;
    this.part("verdict").classList.toggle("bad", !isSame);
    this.part("error").textContent = error;
    this.part("actions").hidden = isAnswered;
  }

  toJSON() {
    return {...this.saved, runs: this.runs.map(run => run.saved)};
  }
}

// The server's state

let checks = 0, checkTimer = 0, recommended = null;

function showKeyStatus(text, isGood) {
  ui.locked.hidden = false;
  ui.keyStatus.textContent = text;
  ui.keyStatus.className = isGood ? "good" : "bad";
  ui.key.ariaInvalid = String(!isGood);
}

function checkServerIn(milliseconds) {
  clearTimeout(checkTimer);
  checkTimer = setTimeout(checkServer, milliseconds);
}

// The server may have been restarted with another model or key, so this runs again and again.
async function checkServer() {
  const check = ++checks;
  const outcome = await call("v1/models").then(response => response.json()).catch(error => error);
  if (check !== checks) return;  // a newer check is under way
  ui.notice.textContent = "";
  if (outcome instanceof KeyError) {
    const isFirst = ui.locked.hidden;
    showKeyStatus(outcome.message, false);
    if (isFirst && !ui.message.value) ui.key.focus();
  } else if (outcome instanceof Error) {
    ui.model.textContent = "";
    ui.notice.textContent = outcome.message;
    checkServerIn(1500);
  } else {
    const [{id, default_sampling: sampling}] = outcome.data;
    ui.model.textContent = id;
    // Temperature 1 alone is the protocol's default, which stands where nothing is recommended.
    recommended = sampling.temperature === 1 && Object.keys(sampling).length === 1 ? null : sampling;
    showOptions();
    if (!ui.locked.hidden) showKeyStatus("The key is accepted.", true);
    for (const turn of turns.filter(turn => turn.saved.isOffline)) {
      turn.update({error: "The connection was lost. The server is reachable again.", isOffline: false});
    }
    if (!running) renderAll();
  }
}

// Answering

// The first run of an attempt replaces those of an earlier attempt only once it has text itself.
async function stream(turn, request, title = "", isFirst = true) {
  const run = new Run({title, isRaw: !request.messages, status: "Stopped."});
  const earlier = turn.runs, {signal} = running;
  const path = request.messages ? "v1/chat/completions" : "v1/completions";
  const isSampled = (request.temperature ?? recommended?.temperature) !== 0;
  let stats = null;
  turn.setRuns([...earlier, run]);
  run.show("Reading the prompt…");
  // A comparison is rendered afterwards, so that it times nothing but the model.
  if (!turn.saved.isComparison) run.render();
  try {
    const response = await call(path, {...request, stream: true, trace: true, stats: true}, signal);
    for await (const {choices: [choice]} of events(response)) {
      if (!choice) continue;
      const pieces = (choice.trace ?? []).map(({kind, text}) => [kind, text]);
      run.add(pieces, choice.delta?.content ?? choice.text ?? "");
      if (isFirst && turn.runs.length > 1 && (pieces.length || choice.stats)) turn.setRuns([run]);
      if (choice.stats) run.saved.status = figures(choice, isSampled);
      stats = choice.stats ?? stats;
      run.show(stats ? run.saved.status : "Writing…");
    }
    return {text: run.text, stats};
  } catch (error) {
    run.show(run.saved.status = signal.aborted ? "Stopped." : "Unfinished.");
    if (!run.text && (earlier.length || !signal.aborted)) turn.setRuns(earlier);
    throw error;
  }
}

// A new salt keeps each run out of the other's cache. Speculation goes first, so that no drafter
// can have learned the answer, and plain decoding has nothing else to gain from going second.
async function compare(turn, request) {
  const cold = speculate => ({...request, speculate, cache_salt: randomNumbers(4).join("-")});
  request.seed ??= randomNumbers(1)[0];
  const on = await stream(turn, cold(true), "Speculation on");
  const off = await stream(turn, cold(false), "Speculation off", false);
  const isSame = on.text === off.text;
  const texts = isSame ? "The texts are identical." : firstDifference(on.text, off.text);
  turn.update({verdict: `${speeds(on.stats, off.stats)}\n${texts}`, isSame});
}

const usesRecommended = () => recommended && !ui.raw.checked;

function requestFor(turn) {
  const request = {
    max_tokens: numberIn(ui.tokens),
    temperature: numberIn(ui.temperature) ?? (usesRecommended() ? undefined : 0),
    seed: numberIn(ui.seed),
    speculate: ui.speculate.checked,
  };
  if (ui.raw.checked) return {...request, prompt: turn.saved.question};
  const messages = ui.system.value.trim() ? [{role: "system", content: ui.system.value}] : [];
  for (const {saved, answer} of turns.filter(other => other !== turn && other.answer)) {
    messages.push({role: "user", content: saved.question}, {role: "assistant", content: answer});
  }
  return {...request, messages: [...messages, {role: "user", content: turn.saved.question}]};
}

// Each button keeps its place, so that the second click of a double click cannot hit another.
function setRunning(controller) {
  const hadFocus = document.activeElement.matches("button");
  running = controller;
  ui.send.disabled = ui.compare.disabled = Boolean(controller);
  ui.stop.disabled = !controller;
  ui.turns.ariaBusy = String(Boolean(controller));
  // The focused button may be disabled now. On a phone, though, this would bring up the keyboard.
  if (hadFocus && !hasTouchKeyboard()) ui.message.focus();
}

async function attempt(turn) {
  const controller = new AbortController();
  setRunning(controller);
  turn.update({verdict: "", error: "", isOffline: false, isAnswered: false});
  ui.spoken.textContent = "";
  save();
  try {
    await (turn.saved.isComparison ? compare : stream)(turn, requestFor(turn));
    turn.update({isAnswered: true});
    ui.spoken.textContent = turn.saved.verdict || turn.answer;
  } catch (error) {
    if (!controller.signal.aborted) {
      turn.update({error: error.message, isOffline: error instanceof ConnectionError});
    }
    if (error instanceof KeyError) {
      showKeyStatus(error.message, false);
      ui.key.focus();
    }
  }
  turn.runs.forEach(run => run.render());
  setRunning(null);
  save();
  checkServer();
}

// The list of turns

function renderAll() {
  for (const turn of turns) turn.runs.forEach(run => run.render());
}

function showTurns(shown) {
  turns = shown;
  ui.turns.replaceChildren(...turns.map(turn => turn.node));
  showUndo();
  save();
}

function showUndo() {
  ui.undo.hidden = !previousTurns.length;
  ui.undo.textContent = turns.length ? "Previous chat" : "Undo";
}

function switchTo(shown) {
  running?.abort();
  previousTurns = turns;
  isFollowing = true;
  showTurns(shown);
  renderAll();
  if (!hasTouchKeyboard()) ui.message.focus();
}

function takeBack(turn) {
  ui.message.value = [turn.saved.question, ui.message.value].filter(Boolean).join("\n\n");
  showTurns(turns.filter(other => other !== turn));
  ui.message.focus();
}

// The view follows the end of the conversation until the user scrolls up.
let isFollowing = true, lastScrollTop = 0;
ui.scroller.addEventListener("scroll", () => {
  const {scrollTop, scrollHeight, clientHeight} = ui.scroller;
  if (scrollHeight - scrollTop - clientHeight < 4) isFollowing = true;
  else if (scrollTop < lastScrollTop) isFollowing = false;
  lastScrollTop = scrollTop;
});
const follower = new ResizeObserver(() => {
  if (isFollowing && turns.length) ui.scroller.scrollTop = ui.scroller.scrollHeight;
});
follower.observe(ui.turns);
follower.observe(ui.scroller);

// What the tab keeps over a reload. The API key is left out, as browsers write this store to disk.

const STORE = "leadout-page-v1";
const FIELDS = ["message", "system", "tokens", "temperature", "seed", "speculate", "raw", "marks", "legend", "options"];
const propertyOf = node => node.matches("details") ? "open" : node.type === "checkbox" ? "checked" : "value";

function save() {
  const fields = Object.fromEntries(FIELDS.map(name => [name, ui[name][propertyOf(ui[name])]]));
  try {
    sessionStorage.setItem(STORE, JSON.stringify({fields, turns, previousTurns}));
    ui.unsaved.hidden = true;
  } catch {  // the store is full, or the browser blocks it
    ui.unsaved.hidden = false;
  }
}

function restore() {
  let saved = null;
  try {
    saved = JSON.parse(sessionStorage.getItem(STORE));
  } catch {}  // `save` tells the user
  if (!saved) return;
  for (const name of FIELDS) ui[name][propertyOf(ui[name])] = saved.fields[name];
  previousTurns = saved.previousTurns.map(turn => new Turn(turn));
  showTurns(saved.turns.map(turn => new Turn(turn)));
}

// The controls

const optionsAreValid = () => [ui.tokens, ui.temperature, ui.seed].every(field => field.reportValidity());

function showOptions() {
  ui.system.disabled = ui.raw.checked;
  ui.temperature.placeholder = usesRecommended() ? recommended.temperature : 0;
}

ui.form.addEventListener("submit", event => {
  event.preventDefault();
  if (running) return;
  const turn = new Turn({question: ui.message.value, isComparison: event.submitter === ui.compare});
  ui.message.value = "";
  turns.push(turn);
  ui.turns.append(turn.node);
  isFollowing = true;
  showUndo();
  attempt(turn);
});
ui.message.addEventListener("keydown", event => {
  const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || hasTouchKeyboard());
  if (event.key === "Enter" && sends && !event.isComposing) {
    event.preventDefault();
    if (!running) ui.form.requestSubmit();
  }
});
ui.restart.addEventListener("click", () => turns.length && switchTo([]));
ui.undo.addEventListener("click", () => switchTo(previousTurns));
ui.stop.addEventListener("click", () => running?.abort());
document.addEventListener("keydown", event => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
// A double click counts once, wherever its first click has moved the buttons to.
document.addEventListener("click", event => {
  if (event.detail > 1 && event.target.matches("button")) {
    event.preventDefault();
    event.stopPropagation();
  }
}, {capture: true});
// The browser can point at a bad value only in a field that is visible.
ui.options.addEventListener("invalid", () => { ui.options.open = true; }, {capture: true});
ui.raw.addEventListener("change", showOptions);
ui.key.addEventListener("input", () => checkServerIn(300));
ui.locked.addEventListener("submit", event => {
  event.preventDefault();
  checkServer();
});
window.addEventListener("focus", checkServer);
window.addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save);  // a phone discards a hidden tab unannounced

restore();
showOptions();
checkServer();
