// Requests to the server that sent this page. Paths are relative, so a proxy may put it under any prefix.
"use strict";

async function request(path, key, options = {}) {
  // Headers hold bytes, and the server compares the key as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${bytes}` }) };
  const response = await fetch(path, { ...options, headers }).catch((cause) => {
    throw cause.name === "AbortError" ? cause : new Error("the server can't be reached");
  });
  if (response.ok) return response;
  const problem = (await response.json().catch(() => null))?.error;
  const message = problem?.message ?? `the server answered HTTP ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* chatEvents(body, key, signal) {
  const streamed = JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", key, { method: "POST", body: streamed, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the connection was lost before the reply was complete");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// A small PNG goes as it is. Anything else becomes an upright JPEG, small enough for a request.
async function imageUrl(file) {
  const LONGEST_SIDE = 2048, LARGEST_PNG = 1e6;
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read`);
  });
  if (file.type === "image/png" && file.size <= LARGEST_PNG) {
    const reader = new FileReader();
    await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(file));
    return reader.result;
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height }), pen = canvas.getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
