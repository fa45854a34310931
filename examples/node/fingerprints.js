// Fingerprints and class names, following docs/protocol.md. Nothing here needs NATS.

import { createHash } from "node:crypto";

const sha256 = (data) => createHash("sha256").update(data).digest("hex");

export function fingerprint(...parts) {
  const framed = parts.map((part) => Buffer.from(part)).flatMap((b) => [Buffer.from(`${b.length}:`), b]);
  return sha256(Buffer.concat(framed)).slice(0, 32);
}

export const ofContent = (subject, body, mediaType, intent = "") =>
  fingerprint("content", subject, canonical(body, mediaType), intent);

export function canonical(body, mediaType = "") {
  const type = mediaType.split(";")[0].trim().toLowerCase();
  if (type && !/[/+]json$/.test(type)) return body;
  try {
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(body);
    const value = JSON.parse(text);
    // JSON.parse has checked the grammar, but it rounds numbers, so write from the tokens.
    const written = write(text.match(/"(?:[^"\\]|\\.)*"|[[\]{}]|[^\s"[\]{}:,]+/g).reverse(), 0);
    if (typeof value === "string") return Buffer.from(value);
    return Buffer.concat([Buffer.of(0xff), Buffer.from(written)]);
  } catch {
    return body;
  }
}

function write(tokens, depth) {
  const token = tokens.pop();
  if (token === "[" || token === "{") {
    if (depth === 100) throw new RangeError("nested too deeply");
    const items = [];
    while (!["]", "}"].includes(tokens.at(-1))) items.push(write(tokens, depth + 1));
    tokens.pop();
    return token === "[" ? `[${items}]` : `{${members(items)}}`;
  }
  if (token[0] === '"') {
    const text = JSON.parse(token);
    if (/\p{Surrogate}/u.test(text)) throw new RangeError("a lone surrogate");
    return JSON.stringify(text);
  }
  return /^[-\d]/.test(token) ? exactNumber(token) : token;
}

function members(keysAndValues) {
  const latest = new Map();
  for (let i = 0; i < keysAndValues.length; i += 2) latest.set(keysAndValues[i], keysAndValues[i + 1]);
  const bytes = (key) => Buffer.from(JSON.parse(key)); // UTF-8 sorts by code point; UTF-16 does not
  return [...latest].sort(([a], [b]) => bytes(a).compare(bytes(b))).map((pair) => pair.join(":"));
}

function exactNumber(token) {
  const [, sign, whole, fraction = "", exponent = "0"] = token.match(/^(-?)(\d+)(?:\.(\d+))?(?:e(.+))?$/i);
  const isLongInteger = token === sign + whole && token.length > 4300;
  if (Math.abs(exponent) > 400 || isLongInteger) throw new RangeError("out of range");
  const padding = "0".repeat(Math.abs(exponent) + 1);
  const digits = padding + whole + fraction + padding;
  const point = padding.length + whole.length + Number(exponent);
  const before = digits.slice(0, point).replace(/^0+(?=\d)/, "");
  const after = digits.slice(point).replace(/0+$/, "");
  const number = after ? `${before}.${after}` : before;
  return number === "0" ? number : sign + number;
}

export function className({ pattern }) {
  if (!pattern) return "default";
  const words = pattern.toLowerCase().replaceAll("*", "any").replaceAll(">", "all").match(/[a-z0-9]+/g);
  const readable = (words ?? []).join("-").slice(0, 40).replace(/-$/, "");
  return `${readable || "rule"}-${sha256(pattern).slice(0, 8)}`;
}

export function ruleFor(subject, rules) {
  const rank = ({ pattern }) => pattern.split(".").map((token) => (token === ">" ? 0 : token === "*" ? 1 : 2)).join("");
  const matching = rules.subjects.filter(({ pattern }) => matches(pattern, subject));
  return matching.sort((a, b) => (rank(a) < rank(b) ? 1 : -1))[0] ?? rules.default;
}

function matches(pattern, subject) {
  const [wanted, tokens] = [pattern.split("."), subject.split(".")];
  const fits = wanted.at(-1) === ">" ? tokens.length >= wanted.length : tokens.length === wanted.length;
  return fits && wanted.every((token, i) => ["*", ">", tokens[i]].includes(token));
}
