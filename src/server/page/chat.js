// The page's state and controls.
"use strict";

const $ = (id) => document.getElementById(id);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const isWide = matchMedia("(min-width: 64rem)");
const SAVE_MILLISECONDS = 2000; // how much of a reply a closed tab can lose

let chat = new Chat(); // the one that is shown
let views = new Map(); // of its shown turns, by id
let models = null; // those that chat, once the server has listed them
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

const chosenModel = () => models?.find(({ id }) => id === $("model").value);

function selectModel(name) {
  if (models?.some(({ id }) => id === name)) $("model").value = name;
  const isBlind = chosenModel()?.takes_images === false;
  $("attach").disabled = isBlind;
  $("attach").title = isBlind ? "This model takes no images" : "Attach an image";
}

async function loadModels() {
  try {
    const { data } = await (await request("v1/models", $("key").value.trim())).json();
    models = data.filter((model) => model.chats);
    $("model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
    selectModel(chat.heading.model ?? recall("model"));
    $("send").disabled = $("model").disabled = !models.length;
    const others = data.map(({ id }) => id).join(", ");
    notify(models.length ? "" : `No model of this server can chat. It has ${others}, for the API at /v1.`);
  } catch (problem) {
    report(problem);
    if (problem.status === 503) setTimeout(loadModels, 1000);
  }
}

function setImages(urls) {
  images = urls;
  $("attached").replaceChildren(...imageChips(images, setImages));
}

async function attach(files) {
  if ($("attach").disabled) return notify(`${$("model").value} takes no images.`);
  for (const file of [...files]) await imageUrl(file).then((url) => setImages([...images, url]), report);
}

function showChats(shown) {
  $("chats").hidden = !shown;
  $("show-chats").setAttribute("aria-expanded", shown);
}

function reportStorage(problem) {
  notify(`This browser could not keep the chat (${problem?.name}), so it lasts only until the page is left.`);
}

function markOpenChat() {
  for (const row of $("chat-list").children) row.firstChild.ariaCurrent = row.dataset.id === chat.heading.id;
}

async function listChats() {
  const headings = await saved.chats().catch(() => []);
  const row = (heading) => {
    const open = button("open", heading.title, () => openChat(heading), { title: heading.title, dir: "auto" });
    const remove = button("remove", "×", () => removeChats(heading), { ariaLabel: `Delete ${heading.title}` });
    const item = element("li", {}, open, remove);
    item.dataset.id = heading.id;
    return item;
  };
  $("chat-list").replaceChildren(...headings.sort((a, b) => b.updated - a.updated).map(row));
  $("remove-all").hidden = !headings.length;
  markOpenChat();
  return headings;
}

function saveChat(owner, turns = []) {
  if (owner.isDeleted || !owner.heading.title) return;
  return saved.put(owner.heading, turns).then(listChats, reportStorage);
}

function saveTurn(owner, turn) {
  owner.heading.title ||= [...turn.prompt.trim().replace(/\s+/g, " ")].slice(0, 80).join("") || "Image";
  owner.heading.updated = Date.now();
  // Another tab may have deleted the chat, so the turns that lead here are saved again with the first.
  const changed = owner.savedTurn === turn.id ? [turn] : [...owner.path(turn.parent), turn];
  owner.savedTurn = turn.id;
  return saveChat(owner, changed);
}

function showTurns() {
  const view = (turn) => {
    const actions = { resend: (prompt, urls) => resend(turn, prompt, urls), choose: chooseVersion };
    return [turn.id, turnView(turn, chat.children(turn.parent), actions)];
  };
  views = new Map(chat.path().map(view));
  $("log").replaceChildren(...[...views.values()].map(({ node }) => node));
}

function chooseVersion(turn, buttonName) {
  chat.choose(turn);
  showTurns();
  const { node } = views.get(turn.id);
  (node.querySelector(`.${buttonName}:enabled`) ?? node.querySelector(".below :enabled")).focus();
  saveChat(chat);
}

// A reply that is still coming is stopped, and stays in its own chat.
function switchChat(next) {
  running?.abort();
  chat = next;
  remember("chat", chat.heading.id);
  $("system").value = chat.heading.system ?? recall("system") ?? "";
  selectModel(chat.heading.model);
  showTurns();
  $("log").scrollTop = $("log").scrollHeight;
  markOpenChat();
  if (!isWide.matches) showChats(false);
}

async function openChat(heading) {
  if (heading.id === chat.heading.id) return isWide.matches || showChats(false);
  await saved.turns(heading.id).then((turns) => switchChat(new Chat(heading, turns)), reportStorage);
}

function newChat() {
  switchChat(new Chat());
  if (models?.length) notify("");
  $("prompt").focus();
}

// One chat, or without a heading all of them.
async function removeChats(heading) {
  if (!confirm(heading ? `Delete "${heading.title}"?` : "Delete all chats from this browser?")) return;
  if (!heading || heading.id === chat.heading.id) {
    chat.isDeleted = true;
    newChat();
  }
  await (heading ? saved.remove(heading.id) : saved.clear()).then(listChats, reportStorage);
}

function requestBody(turns) {
  const messages = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  for (const turn of turns) {
    const parts = turn.images.map((url) => ({ type: "image_url", image_url: { url } }));
    if (turn.prompt) parts.push({ type: "text", text: turn.prompt });
    messages.push({ role: "user", content: turn.images.length ? parts : turn.prompt });
    if (turn !== turns.at(-1))
      messages.push({ role: "assistant", content: turn.answer, reasoning_content: turn.reasoning || undefined });
  }
  const number = (id) => ($(id).value ? Number($(id).value) : undefined);
  const model = $("model").value || undefined;
  return { model, messages, temperature: number("temperature"), max_tokens: number("max-tokens") };
}

// Until the server's count arrives, each piece counts as a token. The rate leaves out the wait for the first.
// The view follows a growing reply only while the reader stays at the end.
async function receive(owner, turn, signal) {
  const log = $("log"), view = views.get(turn.id), body = requestBody(owner.path(turn.id));
  let tokens = 0, first = 0, last = 0, kept = -Infinity, ending = "", frame = 0;
  function draw(busy) {
    const rate = tokens > 1 && last - first > 20 && `${(((tokens - 1) * 1000) / (last - first)).toFixed(1)} tokens/s`;
    const figures = [models?.length > 1 && body.model, `${tokens} token${tokens === 1 ? "" : "s"}`, rate, ending];
    turn.figures = busy && !tokens ? "Waiting…" : figures.filter(Boolean).join(" · ");
    frame = 0;
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    view.update(busy);
    if (atEnd) log.scrollTop = log.scrollHeight;
  }
  draw(true);
  try {
    for await (const event of chatEvents(body, $("key").value.trim(), signal)) {
      const { delta, finish_reason: finish } = event.choices[0] ?? {};
      if (delta?.content || delta?.reasoning_content) {
        turn.answer += delta.content ?? "";
        turn.reasoning += delta.reasoning_content ?? "";
        last = performance.now();
        if (!tokens++) first = last;
        if (last - kept > SAVE_MILLISECONDS) {
          kept = last;
          saveTurn(owner, { ...turn, figures: "broken off" });
        }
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
  $("log").classList.toggle("running", Boolean(running));
}

// Adds a turn after `parent`. False, with the chat as it was, if it fails or is stopped before any reply.
async function converse(parent, prompt, urls) {
  const owner = chat, before = owner.heading.last, turn = owner.add(parent, prompt, urls);
  Object.assign(owner.heading, { system: $("system").value, model: $("model").value });
  notify("");
  setRunning(new AbortController());
  showTurns();
  $("log").scrollTop = $("log").scrollHeight;
  const isKept = (await receive(owner, turn, running.signal)) || Boolean(turn.answer || turn.reasoning);
  if (isKept) {
    await saveTurn(owner, turn);
  } else {
    owner.turns.delete(turn.id);
    owner.heading.last = before;
    if (owner === chat) showTurns();
  }
  setRunning(null);
  return isKept;
}

// What is not answered goes back to where it was typed, so nothing is lost.
async function send() {
  const prompt = $("prompt").value, urls = images;
  if (running || $("send").disabled || (!prompt.trim() && !urls.length)) return;
  $("prompt").value = "";
  fitHeight($("prompt"));
  setImages([]);
  if (await converse(chat.heading.last, prompt, urls)) return;
  $("prompt").value = [prompt, $("prompt").value].filter(Boolean).join("\n");
  fitHeight($("prompt"));
  setImages([...urls, ...images]);
}

async function resend(turn, prompt, urls) {
  if (running || (await converse(turn.parent, prompt, urls))) return;
  if (prompt !== turn.prompt || urls !== turn.images) views.get(turn.id)?.edit({ prompt, images: urls });
}

async function restore() {
  // Version 0.1.0 kept one chat, as a list in the tab's storage.
  for (const old of recall("turns") ?? [])
    await saveTurn(chat, Object.assign(chat.add(chat.heading.last), old));
  remember("turns", null);
  const blank = chat, open = (await listChats()).find(({ id }) => id === recall("chat"));
  if (chat !== blank || running) return;
  await (open ? openChat(open) : switchChat(chat));
}

for (const id of ["key", "temperature", "max-tokens", "theme", "system", "model"]) {
  $(id).value = recall(id) ?? $(id).value;
  $(id).addEventListener("change", () => remember(id, $(id).value));
}
for (const id of ["system", "model"])
  $(id).addEventListener("change", () => {
    chat.heading[id] = $(id).value;
    selectModel();
    saveChat(chat);
  });
$("key").addEventListener("change", loadModels);
$("theme").addEventListener("change", applyTheme);
prefersDark.addEventListener("change", applyTheme);
isWide.addEventListener("change", () => showChats(isWide.matches));
document.onvisibilitychange = listChats; // another tab may have changed them
$("show-settings").onclick = () => showSettings($("settings").hidden);
$("show-chats").onclick = () => showChats($("chats").hidden);
$("log").onclick = () => void (isWide.matches || showChats(false));
$("remove-all").onclick = () => removeChats();
$("clear").onclick = newChat;
$("stop").onclick = () => running?.abort();
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach($("files").files).then(() => ($("files").value = ""));
$("prompt").oninput = () => fitHeight($("prompt"));
$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("prompt").onkeydown = (event) => {
  if (!isSendKey(event)) return;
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
showChats(isWide.matches);
restore().finally(loadModels);
