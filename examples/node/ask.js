// Publish a task from Node, and print the agent's answer.
//
//   npm install
//   fiamme run greeter.py &    # wait until it says "ready"
//   FIAMME_URL="$(fiamme broker)" node ask.js visitors.greet '{"name": "Zoë"}' [KEY]

import { connectTo, Fiamme } from "./client.js";

const [subject, json, key] = process.argv.slice(2);
const { FIAMME_URL, NAMESPACE = "fiamme" } = process.env;
if (!FIAMME_URL || !json) {
  console.error('usage: FIAMME_URL="$(fiamme broker)" node ask.js SUBJECT JSON [KEY]');
  process.exit(2);
}

const connection = await connectTo(FIAMME_URL);
try {
  const answer = await new Fiamme(connection, NAMESPACE).request(subject, json, { key });
  console.log(answer.string());
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  await connection.close();
}
