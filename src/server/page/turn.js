// One turn on the screen: the message, its reply and their buttons.
"use strict";

const button = (className, label, onclick, more) =>
  element("button", { type: "button", className, onclick, ...more }, label);

function imageChips(urls, onchange) {
  return urls.map((src, place) => {
    const remove = () => onchange(urls.filter((_, i) => i !== place));
    return button("chip", [element("img", { src, alt: "Attached image" }), "×"], remove, { title: "Remove" });
  });
}

// A touch keyboard has no Shift-Enter, so there Enter starts a new line.
const isSendKey = (event) =>
  event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;

function fitHeight(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight + 2}px`;
}

// Without HTTPS or localhost there is no clipboard API, but a selection can still be copied.
function copy(node, text) {
  getSelection().selectAllChildren(node);
  if (navigator.clipboard) navigator.clipboard.writeText(text).catch(() => document.execCommand("copy"));
  else document.execCommand("copy");
}

// Stands in for `shown` until the edit is sent or cancelled.
function showEditor(shown, { prompt, images }, onsend) {
  const field = element("textarea", { value: prompt, rows: 1, dir: "auto", ariaLabel: "Edited message" });
  const chips = element("div", { className: "chips" });
  function setChips(urls) {
    images = urls;
    chips.replaceChildren(...imageChips(urls, setChips));
  }
  function cancel() {
    editor.replaceWith(shown);
    shown.querySelector(".edit").focus();
  }
  const send = () => (field.value.trim() || images.length) && onsend(field.value, images);
  const buttons = element("div", {}, button("cancel", "Cancel", cancel), button("main", "Send", send));
  const editor = element("div", { className: "editor" }, chips, field, buttons);
  field.oninput = () => fitHeight(field);
  field.onkeydown = (event) => {
    if (event.key === "Escape") cancel();
    if (isSendKey(event)) event.preventDefault(), send();
  };
  setChips(images);
  shown.replaceWith(editor);
  fitHeight(field);
  field.focus();
}

function versionButtons(turn, versions, choose) {
  const place = versions.indexOf(turn);
  const step = (className, sign, ariaLabel, other) =>
    button(`${className} idle`, sign, () => choose(other, className), { ariaLabel, disabled: !other });
  if (versions.length < 2) return [];
  return [
    step("earlier", "‹", "Earlier version", versions[place - 1]),
    element("span", { className: "version" }, `${place + 1}/${versions.length}`),
    step("later", "›", "Later version", versions[place + 1]),
  ];
}

// `actions` has resend(prompt, images) and choose(version, buttonName).
function turnView(turn, versions, actions) {
  const thoughts = element("div", {}), summary = element("summary", {});
  const thinking = element("details", { className: "thinking" }, summary, thoughts);
  const answer = element("div", { className: "answer" }), figures = element("div", { className: "figures" });
  const pictures = turn.images.map((src) => element("img", { src, alt: "Attached image" }));
  const message = element("article", { className: "user" }, pictures, element("div", { dir: "auto" }, turn.prompt));
  const edit = (draft) => showEditor(question, draft, actions.resend);
  const question = element("div", { className: "question" }, button("edit idle", "Edit", () => edit(turn)), message);
  const below = element(
    "div",
    { className: "below" },
    versionButtons(turn, versions, actions.choose),
    button("copy-answer idle", "Copy", () => copy(answer, turn.answer)),
    button("regenerate idle", "Regenerate", () => actions.resend(turn.prompt, turn.images)),
    figures,
  );
  const reply = element("article", { className: "assistant" }, thinking, answer, below);
  answer.onclick = ({ target }) => {
    const code = target.matches(".copy") && target.closest(".code").querySelector("code");
    if (code) copy(code, code.textContent);
  };
  function update(busy) {
    reply.setAttribute("aria-busy", busy);
    thinking.hidden = !turn.reasoning;
    summary.textContent = busy && !turn.answer ? "Thinking…" : "Reasoning";
    if (thoughts.textContent !== turn.reasoning) thoughts.textContent = turn.reasoning;
    markdown(answer, turn.answer);
    figures.textContent = turn.figures;
  }
  update(false);
  return { node: element("section", {}, question, reply), update, edit };
}
