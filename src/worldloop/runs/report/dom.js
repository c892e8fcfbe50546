"use strict";

const MOST_CHARACTERS = 400;
const MOST_HIGHLIGHTS = 2000;

// Children that are strings become text nodes. Nothing in the report is ever parsed as HTML.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child instanceof Node || typeof child === "string") node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function refill(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

// A number that is not finite arrives as the string "NaN", "Infinity" or "-Infinity".
const isNotFinite = (value) => value != null && !Number.isFinite(Number(value));

const fixed = (value, digits = 2) => (value == null ? "–" : Number(value).toFixed(digits));

function signed(value) {
  if (isNotFinite(value)) return String(value);
  return Math.abs(value) < 5e-4 ? "0" : (value > 0 ? "+" : "−") + Math.abs(value).toFixed(3);
}

const whole = (value) => Math.round(value).toLocaleString("en");

const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const sum = (values) => values.reduce((total, value) => total + Number(value), 0);

// A narrow page shows some tables' cells one below the other, each under its `data-heading`.
const table = (headings, rows) =>
  html(
    "table",
    {},
    html("tr", {}, headings.map((heading) => html("th", {}, heading))),
    rows.map((row) => html("tr", {}, row.map((cell, index) => html("td", { "data-heading": headings[index] }, cell)))),
  );

const pre = (text) => html("pre", {}, text ?? "");

// An option is a name, or a pair of a value and its label.
const select = (id, options) =>
  html("select", { id }, options.map((one) => html("option", { value: [one].flat()[0] }, [one].flat().at(-1))));

const searchBox = (id, label) => html("input", { id, type: "search", placeholder: "Search", "aria-label": label });

function foldButton(label, open) {
  const button = html("button", { class: "fold" }, `⋯ ${label}`);
  button.addEventListener("click", () => open(button));
  return button;
}

// A long text shows its two ends, around a button that opens the rest.
function foldedText(text) {
  if (text.length <= MOST_CHARACTERS) return text;
  const [shown, end] = [html("span"), MOST_CHARACTERS / 4];
  const button = foldButton(`${whole(text.length - 2 * end)} more characters`, () => refill(shown, text));
  return fill(shown, {}, [text.slice(0, end), button, text.slice(-end)]);
}

// Every second piece is one that differs.
const marked = (pieces, show = (text) => text) =>
  pieces.map((text, index) => (index % 2 ? html("mark", {}, show(text)) : show(text)));

// Gives a function that tells whether an item's texts hold a query, in any case.
function searcher(textsOf) {
  const known = new Map();
  return (item, query) => {
    if (query && !known.has(item)) known.set(item, textsOf(item).flat(Infinity).join("\n").toLowerCase());
    return !query || known.get(item).includes(query.toLowerCase());
  };
}

function highlight(name, root, query) {
  const [ranges, texts] = [[], document.createTreeWalker(root, NodeFilter.SHOW_TEXT)];
  const pattern = new RegExp(query.replace(/[^\w\s]/g, "\\$&"), "gi");
  while (query && ranges.length < MOST_HIGHLIGHTS && texts.nextNode()) {
    const node = texts.currentNode;
    for (const { index, 0: found } of node.data.matchAll(pattern)) {
      ranges.push(new StaticRange({ startContainer: node, startOffset: index, endContainer: node, endOffset: index + found.length }));
    }
  }
  CSS.highlights?.set(name, new Highlight(...ranges.slice(0, MOST_HIGHLIGHTS)));
}
