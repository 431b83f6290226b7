// Showing an answer. A piece is [kind, text], and all but the "rejected" ones join to the text.

const textOf = pieces => pieces.map(([kind, text]) => kind === "rejected" ? "" : text).join("");

// Pieces of one kind are joined, so that an emoji which arrives in parts ends up in one element.
function extend(pieces, more) {
  for (const [kind, text] of more) {
    if (pieces.at(-1)?.[0] === kind) pieces.at(-1)[1] += text;
    else pieces.push([kind, text]);
  }
  return pieces;
}

// Removes the pieces from this offset in the text on, and returns them.
function cutFrom(pieces, offset) {
  let index = 0;
  for (; index < pieces.length && offset > 0; index++) offset -= textOf([pieces[index]]).length;
  const rest = pieces.splice(index);
  if (offset < 0) {
    const [kind, text] = pieces.pop();
    pieces.push([kind, text.slice(0, offset)]);
    rest.unshift([kind, text.slice(offset)]);
  }
  return rest;
}

// Builds a node of the tree that text/markdown/elements.py gives.
function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const [tag, attributes, children] = node, element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(build(child));
  return element;
}

function appendVerbatim(parent, pieces) {
  for (const [kind, text] of pieces) {
    if (kind === "rejected") {
      parent.append(build(["del", {class: kind, "data-text": text.replaceAll("\n", "\\n")}, []]));
    } else if (parent.lastChild?.className === kind) {
      parent.lastChild.firstChild.appendData(text);
    } else {
      parent.append(build(["span", {class: kind}, [text]]));
    }
  }
}

// Makes the children from `start` on equal to `wanted`. What is unchanged stays in place, and so
// keeps the user's selection and its scroll position.
function patch(parent, wanted, start = 0) {
  const present = [...parent.childNodes].slice(start);
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  present.slice(wanted.length).forEach(node => node.remove());
}

// The server renders the Markdown. Until `render` is called, and whenever the server cannot do
// it, the text is shown verbatim.
class AnswerView {
  #node;
  #finished = 0;  // how many of the node's children are blocks that will not change
  #rest = [];  // the pieces after those blocks, as the server last returned them
  #arrived = [];  // the pieces that have come since
  #isVerbatim = true;
  #isDrawing = false;
  #endPause = () => {};

  constructor(node) {
    this.#node = node;
  }

  add(pieces) {
    if (!pieces.length) return;
    extend(this.#arrived, pieces);
    if (!this.#isVerbatim) this.#draw();
    else if (this.#node.lastChild) appendVerbatim(this.#node.lastChild, pieces);
    else this.#showVerbatim();
  }

  render() {
    this.#isVerbatim = false;
    this.#endPause();
    this.#draw();
  }

  async #draw() {
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    while (this.#arrived.length && !this.#isVerbatim) {
      this.#node.ariaBusy = "true";
      const pieces = extend(this.#rest, this.#arrived.splice(0));
      const reply = await call("page/markdown", {pieces}).then(sent => sent.json()).catch(() => null);
      if (reply) {
        patch(this.#node, [...reply.finished, ...reply.unfinished].map(build), this.#finished);
        this.#finished += reply.finished.length;
        this.#rest = reply.rest;
      } else {
        this.#arrived = extend(this.#rest.splice(0), this.#arrived);
        this.#showVerbatim();
      }
      this.#node.ariaBusy = String(Boolean(reply && this.#arrived.length));
      // Rendering takes time from the model, so a longer block is redrawn less often.
      await new Promise(resolve => {
        this.#endPause = resolve;
        setTimeout(resolve, 80 + textOf(this.#rest).length / 20);
      });
    }
    this.#isDrawing = false;
  }

  #showVerbatim() {
    const paragraph = build(["p", {class: "verbatim", dir: "auto"}, []]);
    appendVerbatim(paragraph, this.#arrived);
    patch(this.#node, [paragraph], this.#finished);
    this.#isVerbatim = true;
  }
}

// The first token comes with the prefill, so it counts for neither rate.
const rate = stats => (stats.completion_tokens - 1) / stats.decode_seconds;

function figures({stats, finish_reason}, isSampled) {
  const count = stats.completion_tokens;
  const cut = finish_reason === "length" ? " (cut off)" : "";
  return [
    `${count} token${count === 1 ? "" : "s"}${cut}`,
    stats.target_calls && `${rate(stats).toFixed(1)} tokens/s`,
    stats.drafted && `${stats.accepted} of ${stats.drafted} drafts accepted`,
    stats.target_calls && `${((count - 1) / stats.target_calls).toFixed(2)} tokens per pass`,
    `prompt read in ${stats.prefill_seconds.toFixed(2)}\u00a0s`,
    isSampled && `seed ${stats.seed}`,
  ].filter(Boolean).join(" · ");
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

function firstDifference(...texts) {
  const [on, off] = texts.map(text => [...text]);
  let at = 0;
  while (on[at] === off[at]) at++;
  const rest = text => at < text.length ? JSON.stringify(text.slice(at, at + 30).join("")) : "the end";
  return `THE TEXTS DIFFER after ${at} characters: ${rest(on)} with speculation, ${rest(off)} without.`;
}

