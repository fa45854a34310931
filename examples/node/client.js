// A small Fiamme client on the official NATS client, following docs/protocol.md.

import { randomBytes } from "node:crypto";
import { jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect, headers } from "@nats-io/transport-node";
import { className, fingerprint, ofContent, ruleFor } from "./fingerprints.js";

const JSON_TYPE = "application/json";
const SOURCE = "/examples/node";

const randomId = () => randomBytes(16).toString("hex");

// The official client ignores a login in the address, and the local broker's has a token.
export function connectTo(addresses) {
  const urls = addresses.split(",").map((each) => new URL(each.includes("://") ? each : `nats://${each.trim()}`));
  const [user, pass] = [urls[0].username, urls[0].password].map(decodeURIComponent);
  return connect({
    servers: urls.map((url) => url.host),
    ...(pass ? { user, pass } : user && { token: user }),
    ...(urls[0].protocol === "tls:" && { tls: {} }),
  });
}

export class Fiamme {
  constructor(connection, namespace = "fiamme") {
    this.connection = connection;
    this.namespace = namespace;
    this.internal = `_fiamme.${namespace}`;
    this.js = jetstream(connection);
  }

  // A plain message, which the agent stamps. With a key, a repeat gets the stored answer.
  async request(subject, json, { key, timeout = 60_000 } = {}) {
    const token = randomId();
    const answers = this.connection.subscribe(`${this.internal}.answer.${token}`, { timeout });
    try {
      await this.#send(`${this.namespace}.${className(await this.#rule(subject))}.${subject}`, json, {
        "Content-Type": JSON_TYPE,
        "Fiamme-Reply": token,
        ...(key && { "Fiamme-Key": encodeURIComponent(key) }),
      });
      for await (const answer of answers) {
        const status = answer.headers.get("Fiamme-Status");
        if (status === "ok") return answer;
        throw new Error(`the task was ${status}: ${answer.string()}`);
      }
      throw new Error("the connection closed before the answer came");
    } finally {
      answers.unsubscribe();
    }
  }

  // A whole envelope. The same content within the dedup window is the same work, in any language.
  async publish(subject, json) {
    const rule = await this.#rule(subject);
    const [id, now] = [randomId(), new Date()];
    const time = now.getTime() / 1000;
    const receipt = await this.#send(`${this.namespace}.${className(rule)}.${subject}`, json, {
      "Nats-Msg-Id": rule.dedup_window
        ? ofContent(subject, Buffer.from(json), JSON_TYPE)
        : fingerprint("publish", id, time.toFixed(6)),
      "ce-specversion": "1.0",
      "ce-id": id,
      "ce-source": SOURCE,
      "ce-type": encodeURIComponent(subject),
      "ce-time": now.toISOString(),
      "ce-correlationid": id,
      "ce-datacontenttype": JSON_TYPE,
      "Fiamme-Chain": JSON.stringify({ v: 1, started: time }),
    });
    if (!receipt.duplicate) return { id, session: id, duplicate: false };

    // Only the publisher sees the broker drop a message, so it tells the ledgers.
    const { header } = await this.#stored(receipt.stream, { seq: receipt.seq });
    const original = { id: header.get("ce-id"), session: header.get("ce-correlationid") };
    const notice = { ...original, subject, rule: className(rule), source: SOURCE, time };
    await this.#send(`${this.internal}.notice.duplicate`, JSON.stringify(notice), {
      "Nats-Msg-Id": randomId(),
    });
    return { ...original, duplicate: true };
  }

  async #rule(subject) {
    const query = { last_by_subj: `${this.internal}.registry.rules` };
    return ruleFor(subject, (await this.#stored(`${this.namespace}_registry`, query)).json());
  }

  async #stored(stream, query) {
    const manager = await jetstreamManager(this.connection, { checkAPI: false });
    return manager.streams.getMessage(stream, query);
  }

  #send(address, body, fields) {
    const block = headers();
    for (const [name, value] of Object.entries(fields)) block.set(name, value);
    return this.js.publish(address, body, { headers: block });
  }
}
