// What the browser keeps: settings in web storage, and chats in IndexedDB, which has room for images.
"use strict";

// The key lasts as long as the tab, since another program may have this port tomorrow. So does the choice of
// the open chat. Storage can be full or forbidden, and the page works without it.
const storeOf = (name) => (["key", "chat", "turns"].includes(name) ? sessionStorage : localStorage);

function recall(name) {
  try {
    return JSON.parse(storeOf(name).getItem(`ingot.${name}`));
  } catch {
    return null;
  }
}

function remember(name, value) {
  try {
    storeOf(name).setItem(`ingot.${name}`, JSON.stringify(value));
  } catch {}
}

// Each turn is a record of its own, so two tabs that continue one chat both keep what they add.
const saved = (() => {
  const result = (request) =>
    new Promise((resolve, reject) => {
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    });

  let opened;
  async function open() {
    const request = indexedDB.open("ingot", 1);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("chats", { keyPath: "id" });
      request.result.createObjectStore("turns", { keyPath: ["chat", "id"] });
    };
    const database = await result(request);
    database.onversionchange = () => database.close();
    return database;
  }

  async function transact(mode, work) {
    const transaction = (await (opened ??= open())).transaction(["chats", "turns"], mode);
    const request = work(transaction.objectStore("chats"), transaction.objectStore("turns"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request?.result;
  }

  // An array sorts after every string, so this covers all the ids of one chat.
  const turnsOf = (id) => IDBKeyRange.bound([id], [id, []]);
  return {
    chats: () => transact("readonly", (chats) => chats.getAll()),
    turns: (id) => transact("readonly", (_, turns) => turns.getAll(turnsOf(id))),
    put: (heading, changed) =>
      transact("readwrite", (chats, turns) => {
        chats.put(heading);
        for (const turn of changed) turns.put({ ...turn, chat: heading.id });
      }),
    remove: (id) => transact("readwrite", (chats, turns) => void (chats.delete(id), turns.delete(turnsOf(id)))),
    clear: () => transact("readwrite", (chats, turns) => void (chats.clear(), turns.clear())),
  };
})();
