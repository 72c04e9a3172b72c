// Text from the user or the model only ever becomes a text node.

const $ = (id) => document.getElementById(id);

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

/** Fetches from the server, and throws its message if it refuses. */
async function call(path, options = {}) {
  const headers = $("key").value ? { Authorization: `Bearer ${$("key").value}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("key-label").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const pieces = (rest + read.value).split("\n\n");
    rest = pieces.pop();
    for (const piece of pieces) {
      if (piece === "data: [DONE]") return;
      const event = JSON.parse(piece.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/** Nodes for the little Markdown that is shown: code blocks, inline code and bold. */
function formatted(text) {
  const inline = (piece, index) => {
    if (index % 2 === 0) return piece;
    return piece[0] === "`" ? element("code", piece.slice(1, -1)) : element("b", piece.slice(2, -2));
  };
  return text.split(/^ *```.*\n?/m).flatMap((block, index) =>
    index % 2 ? element("pre", block) : block.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map(inline));
}

/** An assistant's message on the page. It is drawn at most once a frame. */
class ReplyView {
  message = { role: "assistant", content: "", reasoning: "" };
  thoughts = element("div");
  fold = element("details", element("summary", "Reasoning"), this.thoughts);
  answer = element("div");
  footer = element("footer");
  article = element("article", this.fold, this.answer, this.footer);
  frame = 0;

  constructor() {
    this.fold.hidden = true;
    $("log").append(this.article);
  }

  add({ content = "", reasoning = "" }) {
    this.message.content += content ?? "";
    this.message.reasoning += reasoning;
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    const log = $("log");
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    this.frame = 0;
    this.fold.hidden = !this.message.reasoning;
    this.thoughts.textContent = this.message.reasoning;
    this.answer.replaceChildren(...formatted(this.message.content));
    if (following) log.scrollTop = log.scrollHeight;
  }
}

let history = [];
let inFlight = null;

function requestBody(messages) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const body = { messages: [...system, ...messages], stream: true, stream_options: { include_usage: true } };
  for (const { name, value, type } of $("sampling").elements) {
    if (value) body[name] = type === "number" ? Number(value) : value;
  }
  return JSON.stringify(body);
}

async function streamReply(messages, view) {
  const sent = performance.now();
  const options = { method: "POST", body: requestBody(messages), signal: inFlight.signal };
  let first, finish;
  for await (const { choices: [choice], usage } of events(await call("v1/chat/completions", options))) {
    first ??= performance.now();
    finish ??= choice?.finish_reason;
    if (choice) view.add(choice.delta);
    if (!usage) continue;
    const speed = (1000 * (usage.completion_tokens - 1)) / Math.max(performance.now() - first, 1);
    view.footer.textContent =
      `${usage.completion_tokens} tokens${finish === "length" ? " (cut off)" : ""} · ` +
      `${speed.toFixed(1)} tokens/s · first in ${Math.round(first - sent)} ms · ` +
      `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`;
  }
}

async function send(content) {
  const messages = history;
  const question = Object.assign(element("article", content), { className: "user" });
  $("log").append(question);
  const view = new ReplyView();
  question.scrollIntoView({ block: "nearest" });
  $("message").value = $("problem").textContent = "";
  $("send").textContent = "Stop";
  inFlight = new AbortController();
  messages.push({ role: "user", content });
  try {
    await streamReply(messages, view);
    messages.push(view.message);
  } catch (error) {
    if (error.name === "AbortError") {
      view.footer.textContent = "stopped";
      messages.push(view.message);
    } else {
      // The turn is taken back, ready to be sent again.
      messages.pop();
      question.remove();
      view.article.remove();
      $("message").value ||= content;
      $("problem").textContent = error.message;
    }
  }
  inFlight = null;
  $("send").textContent = "Send";
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (inFlight) inFlight.abort();
  else if ($("message").value.trim()) send($("message").value);
};

$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!inFlight) $("composer").requestSubmit();
};

$("clear").onclick = () => {
  inFlight?.abort();
  history = [];
  $("log").replaceChildren();
  $("problem").textContent = "";
};

async function showModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

/** The last minute of one figure. Its scale grows from `least` to fit. */
class Chart {
  static points = 60;
  values = [];

  constructor(id, least) {
    this.canvas = $(id).querySelector("canvas");
    this.output = $(id).querySelector("output");
    this.least = least;
  }

  add(value, label) {
    this.values = [...this.values, value].slice(-Chart.points);
    this.output.textContent = label;
    const width = (this.canvas.width = this.canvas.clientWidth * devicePixelRatio);
    const height = (this.canvas.height = this.canvas.clientHeight * devicePixelRatio);
    const top = 1.1 * Math.max(this.least, ...this.values);
    const x = (index) => width * (1 - (this.values.length - 1 - index) / (Chart.points - 1));
    const pen = this.canvas.getContext("2d");
    pen.strokeStyle = pen.fillStyle = getComputedStyle(this.canvas).color;
    pen.lineWidth = 1.5 * devicePixelRatio;
    this.values.forEach((each, index) => pen.lineTo(x(index), (height - 1) * (1 - each / top)));
    pen.stroke();
    pen.lineTo(width, height);
    pen.lineTo(x(0), height);
    pen.globalAlpha = 0.15;
    pen.fill();
  }
}

async function watchMetrics() {
  const [speed, queue, cache] = [new Chart("speed", 10), new Chart("queue", 4), new Chart("cache", 1)];
  for (let last; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    const text = await call("metrics").then((response) => response.text()).catch(() => null);
    if (!text) {
      for (const chart of [speed, queue, cache]) chart.add(0, "no answer");
      last = null;
      continue;
    }
    const metric = (name) => Number(text.match(new RegExp(`^vllm:${name}\\{.* (\\S+)$`, "m"))[1]);
    const now = { time: performance.now(), tokens: metric("generation_tokens_total") };
    const rate = last ? (1000 * (now.tokens - last.tokens)) / (now.time - last.time) : 0;
    const waiting = metric("num_requests_waiting");
    const percent = 100 * metric("kv_cache_usage_perc");
    speed.add(rate, rate.toFixed(0));
    queue.add(waiting, `${waiting} waiting, ${metric("num_requests_running")} running`);
    cache.add(percent, `${percent.toFixed(1)}%`);
    last = now;
  }
}

$("key").onchange = showModel;
showModel();
watchMetrics();
