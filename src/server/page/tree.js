// A chat is a tree of turns: editing a message or regenerating a reply adds a version beside the old one.
"use strict";

// These sort by time. crypto.randomUUID() would not, and is missing without HTTPS.
let lastTime = 0;
function newId() {
  lastTime = Math.max(Date.now(), lastTime + 1);
  return `${String(lastTime).padStart(15, "0")}-${Math.random().toString(36).slice(2)}`;
}

class Chat {
  // The heading is { id, title, system, model, updated, last }, where `last` ends the path that is shown.
  // A turn is { id, parent, prompt, images, reasoning, answer, figures }.
  constructor(heading, turns = []) {
    this.heading = { id: newId(), title: "", last: null, ...heading };
    this.turns = new Map(turns.map((turn) => [turn.id, turn]));
    // A heading that was saved while a turn waited for its reply names a turn that was never kept.
    if (!this.turns.has(this.heading.last)) this.heading.last = turns.at(-1)?.id ?? null;
  }

  // The turns from the first to this one.
  path(id = this.heading.last) {
    const found = [];
    for (let turn = this.turns.get(id); turn; turn = this.turns.get(turn.parent)) found.push(turn);
    return found.reverse();
  }

  children(parent) {
    return [...this.turns.values()].filter((turn) => turn.parent === parent);
  }

  add(parent, prompt, images) {
    const turn = { id: newId(), parent, prompt, images, reasoning: "", answer: "", figures: "" };
    this.turns.set(turn.id, turn);
    this.heading.last = turn.id;
    return turn;
  }

  // Shows this version, and the newest of what followed it.
  choose(turn) {
    for (let next = turn; next; next = this.children(next.id).at(-1)) this.heading.last = next.id;
  }
}
