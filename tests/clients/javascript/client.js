// Does one thing to the pod `web` with Kubernetes' JavaScript client, and prints what came back.

import { PassThrough } from "node:stream";
import { setTimeout } from "node:timers/promises";
import {
  Attach,
  Exec,
  KubeConfig,
  Log,
  PortForward,
} from "@kubernetes/client-node";

const config = new KubeConfig();
config.loadFromDefault();
const web = ["default", "web"];
const input = new PassThrough();
const output = new PassThrough();
const streams = [output, null, input, false];

const actions = {
  logs: () => new Log(config).log(...web, "main", output),
  exec: () => new Exec(config).exec(...web, "main", ["cat"], ...streams),
  attach: () => new Attach(config).attach(...web, "main", ...streams),
  "port-forward": () =>
    new PortForward(config).portForward(...web, [8080], output, null, input),
};
const action = process.argv[2];
await actions[action]();
// The runtime joins stdin before stdout, so an immediate echo could be missed.
await setTimeout(500);
input.write(
  action === "port-forward"
    ? "GET / HTTP/1.0\r\n\r\n"
    : "typed in JavaScript\n",
);

let received = "";
for await (const chunk of output) {
  received += chunk;
  if (/(from edge-a|in JavaScript)\n/.test(received)) break;
}
console.log(received);
process.exit(0);
