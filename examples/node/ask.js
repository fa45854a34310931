// Publish a task from Node, and print the agent's answer.
//
//   npm install
//   FIAMME_URL=nats://127.0.0.1:4222 node ask.js visitors.greet '{"name": "Zoë"}' [KEY]

import { connect } from "@nats-io/transport-node";
import { Fiamme } from "./client.js";

const [subject, json, key] = process.argv.slice(2);
const { FIAMME_URL, NAMESPACE = "fiamme" } = process.env;
if (!FIAMME_URL || !json) {
  console.error("usage: FIAMME_URL=nats://HOST:PORT node ask.js SUBJECT JSON [KEY]");
  process.exit(2);
}

const connection = await connect({ servers: FIAMME_URL });
try {
  const answer = await new Fiamme(connection, NAMESPACE).request(subject, json, { key });
  console.log(answer.string());
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  await connection.close();
}
