// Simple Markdown as DOM nodes. A model's text only ever becomes text nodes, never markup or an attribute.
// Links and images stay as they were written, so a reply can't cause a request.
"use strict";

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

const markdown = (() => {
  const DEEPEST = 12;
  const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*(.*)/s;
  const HEADING = /^(#{1,6})\s+(.*)/s;
  const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
  const QUOTE = /^ {0,3}> ?/;
  const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
  const TABLE_RULE = /^[-:| ]+$/;
  const WORD = /[\p{L}\p{N}]/u;
  const TAGS = { "*": ["em"], "**": ["strong"], "***": ["em", "strong"], "~~": ["del"] };

  // One pass, in which a mark that closes takes over the nodes since the one that opened.
  function inline(text) {
    const nodes = [], open = [];
    const marks = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+/g;
    let at = 0;
    for (let found; (found = marks.exec(text)); at = marks.lastIndex) {
      const mark = found[0], end = marks.lastIndex;
      const before = text[found.index - 1] ?? " ", after = text[end] ?? " ";
      const tags = TAGS[mark.replaceAll("_", "*")];
      const codeEnd = mark[0] === "`" ? text.indexOf(mark, end) : -1;
      const opener = open.findLastIndex((other) => other.mark === mark);
      nodes.push(text.slice(at, found.index));
      if (codeEnd >= 0) {
        nodes.push(element("code", {}, text.slice(end, codeEnd).replace(/^ (.+) $/, "$1")));
        marks.lastIndex = codeEnd + mark.length;
      } else if (tags && opener >= 0 && before.trim() && !(mark[0] === "_" && WORD.test(after))) {
        const inside = nodes.splice(open.splice(opener)[0].place).slice(1);
        nodes.push(tags.reduce((inner, tag) => element(tag, {}, inner), inside));
      } else {
        // Neither snake_case nor 2*3*4 is emphasis.
        const inWord = mark[0] === "_" ? WORD.test(before) : /\w/.test(before) && mark === "*";
        if (tags && opener < 0 && after.trim() && !inWord) open.push({ mark, place: nodes.length });
        nodes.push(mark[0] === "\\" ? mark[1] : mark);
      }
    }
    return [...nodes, text.slice(at)].filter(Boolean);
  }

  const indentOf = (line) => line.search(/\S|$/);
  const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

  function takeWhile(input, test) {
    const start = input.at;
    while (input.at < input.lines.length && test(input.lines[input.at])) input.at++;
    return input.lines.slice(start, input.at);
  }

  // A block that is still being written has no closing fence.
  function code(input) {
    const [, indent, fence, language] = FENCE.exec(input.lines[input.at++]);
    const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
    const text = takeWhile(input, (line) => !closes(line)).map((line) => outdent(line, indent.length));
    input.at++;
    const bar = element("div", {}, language, element("button", { className: "copy", type: "button" }, "Copy"));
    return element("div", { className: "code" }, bar, element("pre", {}, element("code", {}, text.join("\n"))));
  }

  function list(input, depth) {
    const [, , start] = ITEM.exec(input.lines[input.at]);
    const node = start ? element("ol", { start: Number(start) }) : element("ul", {});
    for (let item; (item = ITEM.exec(input.lines[input.at] ?? "")) && !item[2] === !start; ) {
      const first = input.lines[input.at++].slice(item[0].length);
      const rest = takeWhile(input, (line) => !line.trim() || indentOf(line) > item[1].length + 1);
      const lines = [first, ...rest.map((line) => outdent(line, item[0].length))];
      node.append(element("li", {}, blocks(lines, depth + 1)));
    }
    return node;
  }

  function startsTable({ lines, at }) {
    const rule = lines[at + 1] ?? "";
    return lines[at].includes("|") && TABLE_RULE.test(rule) && rule.includes("|") && rule.includes("-");
  }

  function table(input) {
    const cells = (line) => line.trim().replace(/^\||\|$/g, "").replaceAll("\\|", "\0").split("|");
    const cell = (tag, text) => element(tag, {}, inline(text.trim().replaceAll("\0", "|")));
    const row = (tag, line) => element("tr", {}, cells(line).map((text) => cell(tag, text)));
    const [head, , ...body] = takeWhile(input, (line) => line.includes("|"));
    const rows = [row("th", head), ...body.map((line) => row("td", line))];
    return element("div", { className: "table" }, element("table", {}, rows));
  }

  function paragraph(input) {
    const first = input.lines[input.at++];
    const ends = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
    const rest = takeWhile(input, (line) => line.trim() && !ends(line) && !startsTable(input));
    return element("p", { dir: "auto" }, inline([first, ...rest].join("\n").trim()));
  }

  function block(input, depth) {
    const line = input.lines[input.at], heading = HEADING.exec(line);
    if (FENCE.test(line)) return code(input);
    if (heading || RULE.test(line)) {
      input.at++;
      return heading ? element(heading[1].length < 3 ? "h3" : "h4", {}, inline(heading[2])) : element("hr", {});
    }
    if (depth < DEEPEST && ITEM.test(line)) return list(input, depth);
    if (depth < DEEPEST && QUOTE.test(line)) {
      const lines = takeWhile(input, (next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      return element("blockquote", {}, blocks(lines, depth + 1));
    }
    return startsTable(input) ? table(input) : paragraph(input);
  }

  function blocks(lines, depth) {
    const input = { lines, at: 0 }, nodes = [];
    for (;;) {
      takeWhile(input, (line) => !line.trim());
      if (input.at >= lines.length) return nodes;
      nodes.push(block(input, depth));
    }
  }

  // Blocks that are unchanged stay in place, so a selection in them outlasts the stream.
  return (target, text) => {
    const fresh = blocks(text.split(/\r?\n/), 0), shown = [...target.children];
    shown.splice(fresh.length).forEach((node) => node.remove());
    fresh.forEach((node, i) => {
      if (!shown[i]) target.append(node);
      else if (!shown[i].isEqualNode(node)) shown[i].replaceWith(node);
    });
  };
})();
