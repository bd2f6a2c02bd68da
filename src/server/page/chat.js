// The page's state and controls.
"use strict";

const $ = (id) => document.getElementById(id);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

// The key and the conversation last as long as the tab: another program may have this port tomorrow.
// Storage can be full or forbidden, and the page works without it.
const storeOf = (name) => (name === "key" || name === "turns" ? sessionStorage : localStorage);

function recall(name) {
  try {
    return JSON.parse(storeOf(name).getItem(`ingot.${name}`));
  } catch {
    return null;
  }
}

function remember(name, value) {
  try {
    storeOf(name).removeItem(`ingot.${name}`);
    storeOf(name).setItem(`ingot.${name}`, JSON.stringify(value));
  } catch {}
}

let turns = recall("turns") ?? []; // each is { prompt, images, reasoning, answer, figures }
let images = []; // for the next turn, as data URLs
let running = null; // the AbortController of the reply that is coming

function notify(message) {
  $("notice").textContent = message;
  $("notice").hidden = !message;
}

function showSettings(shown) {
  $("settings").hidden = !shown;
  $("show-settings").setAttribute("aria-expanded", shown);
}

function report(problem) {
  if (problem.status !== 401) return notify(problem.message);
  notify($("key").value ? "The API key is wrong." : "This server needs an API key.");
  showSettings(true);
  $("key").focus();
}

function applyTheme() {
  const theme = $("theme").value;
  document.documentElement.classList.toggle("dark", theme === "system" ? prefersDark.matches : theme === "dark");
}

async function loadModels() {
  try {
    const { data } = await (await request("v1/models", $("key").value.trim())).json();
    $("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === recall("model"))));
    notify("");
  } catch (problem) {
    report(problem);
    if (problem.status === 503) setTimeout(loadModels, 1000);
  }
}

function fitPrompt() {
  $("prompt").style.height = "auto";
  $("prompt").style.height = `${$("prompt").scrollHeight + 2}px`;
}

function setImages(urls) {
  images = urls;
  const chip = (src, place) => {
    const onclick = () => setImages(images.filter((_, i) => i !== place));
    return element("button", { title: "Remove", onclick }, element("img", { src, alt: "Attached image" }), "×");
  };
  $("attached").replaceChildren(...images.map(chip));
}

async function attach(files) {
  for (const file of [...files]) await imageUrl(file).then((url) => setImages([...images, url]), report);
}

// Adds a turn to the log. The view follows a growing reply only while the reader stays at the end.
function showTurn(turn) {
  const log = $("log"), thoughts = element("div", {}), summary = element("summary", {});
  const thinking = element("details", { className: "thinking" }, summary, thoughts);
  const answer = element("div", { className: "answer" }), figures = element("div", { className: "figures" });
  const pictures = turn.images.map((src) => element("img", { src, alt: "Attached image" }));
  const question = element("article", { className: "user" }, pictures, element("div", { dir: "auto" }, turn.prompt));
  const reply = element("article", { className: "assistant" }, thinking, answer, figures);
  const node = element("section", {}, question, reply);
  function update(busy) {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    reply.setAttribute("aria-busy", busy);
    thinking.hidden = !turn.reasoning;
    summary.textContent = busy && !turn.answer ? "Thinking…" : "Reasoning";
    if (thoughts.textContent !== turn.reasoning) thoughts.textContent = turn.reasoning;
    markdown(answer, turn.answer);
    figures.textContent = turn.figures;
    if (atEnd) log.scrollTop = log.scrollHeight;
  }
  log.append(node);
  update(false);
  log.scrollTop = log.scrollHeight;
  return { node, update };
}

function requestBody(next) {
  const messages = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  for (const turn of [...turns, next]) {
    const parts = turn.images.map((url) => ({ type: "image_url", image_url: { url } }));
    if (turn.prompt) parts.push({ type: "text", text: turn.prompt });
    messages.push({ role: "user", content: turn.images.length ? parts : turn.prompt });
    if (turn !== next)
      messages.push({ role: "assistant", content: turn.answer, reasoning_content: turn.reasoning || undefined });
  }
  const number = (id) => ($(id).value ? Number($(id).value) : undefined);
  const model = $("model").value || undefined;
  return { model, messages, temperature: number("temperature"), max_tokens: number("max-tokens") };
}

// Until the server's count arrives, each piece counts as a token. The rate leaves out the wait for the first.
async function receive(turn, view, signal) {
  let tokens = 0, first = 0, last = 0, ending = "", frame = 0;
  function draw(busy) {
    const rate = tokens > 1 && last - first > 20 && `${(((tokens - 1) * 1000) / (last - first)).toFixed(1)} tokens/s`;
    const count = `${tokens} token${tokens === 1 ? "" : "s"}`;
    turn.figures = busy && !tokens ? "Waiting…" : [count, rate, ending].filter(Boolean).join(" · ");
    frame = 0;
    view.update(busy);
  }
  draw(true);
  try {
    for await (const event of chatEvents(requestBody(turn), $("key").value.trim(), signal)) {
      const { delta, finish_reason: finish } = event.choices[0] ?? {};
      if (delta?.content || delta?.reasoning_content) {
        turn.answer += delta.content ?? "";
        turn.reasoning += delta.reasoning_content ?? "";
        last = performance.now();
        if (!tokens++) first = last;
      }
      if (finish === "length") ending = "cut off at the token limit";
      tokens = event.usage?.completion_tokens ?? tokens;
      frame ||= requestAnimationFrame(() => draw(true));
    }
    return true;
  } catch (problem) {
    ending = signal.aborted ? "stopped" : "broken off";
    if (!signal.aborted) report(problem);
    return false;
  } finally {
    cancelAnimationFrame(frame);
    draw(false);
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

// A turn that fails or is stopped before any reply goes back to the composer, so nothing typed is lost.
async function send() {
  if (running || (!$("prompt").value.trim() && !images.length)) return;
  const turn = { prompt: $("prompt").value, images, reasoning: "", answer: "", figures: "" };
  const view = showTurn(turn);
  $("prompt").value = "";
  fitPrompt();
  setImages([]);
  notify("");
  setRunning(new AbortController());
  const complete = await receive(turn, view, running.signal);
  setRunning(null);
  if (!view.node.isConnected) return; // a new chat has begun
  if (complete || turn.answer || turn.reasoning) {
    turns.push(turn);
    return remember("turns", turns);
  }
  view.node.remove();
  $("prompt").value = [turn.prompt, $("prompt").value].filter(Boolean).join("\n");
  fitPrompt();
  setImages([...turn.images, ...images]);
}

function clear() {
  running?.abort();
  remember("turns", (turns = []));
  $("log").replaceChildren();
  notify("");
  $("prompt").focus();
}

// Without HTTPS or localhost there is no clipboard API, but a selection can still be copied.
function copyCode(button) {
  const code = button.closest(".code").querySelector("code");
  getSelection().selectAllChildren(code);
  if (navigator.clipboard) navigator.clipboard.writeText(code.textContent).catch(report);
  else document.execCommand("copy");
}

for (const id of ["key", "temperature", "max-tokens", "theme", "system", "model"]) {
  $(id).value = recall(id) ?? $(id).value;
  $(id).addEventListener("change", () => remember(id, $(id).value));
}
$("key").addEventListener("change", loadModels);
$("theme").addEventListener("change", applyTheme);
prefersDark.addEventListener("change", applyTheme);
$("show-settings").onclick = () => showSettings($("settings").hidden);
$("clear").onclick = clear;
$("stop").onclick = () => running?.abort();
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach($("files").files).then(() => ($("files").value = ""));
$("log").onclick = ({ target }) => void (target.matches(".copy") && copyCode(target));
$("prompt").oninput = fitPrompt;
$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
// A touch keyboard has no Shift-Enter, so there Enter starts a new line.
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => void (event.key === "Escape" && running?.abort());
document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
document.ondrop = $("prompt").onpaste = (event) => {
  const data = event.dataTransfer ?? event.clipboardData;
  // Office programs put a picture of copied text beside the text.
  if (!data.files.length || (event.clipboardData && data.types.includes("text/plain"))) return;
  event.preventDefault();
  attach(data.files);
};

applyTheme();
turns.forEach(showTurn);
loadModels();
