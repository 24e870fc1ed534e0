// What to call a deployment's state. The status has the same word for a first load, a recovery and a failed load.

import { withoutByteCounts } from "./format.js";

export class Phases {
  #served = new Set(); // the models that this page has seen ready

  /** Gives each deployment a `phase`, and a `why` if that needs explaining. */
  name({ deployments, nodes }) {
    const alive = nodes.filter((node) => node.state === "alive");
    const isAlive = (member) => alive.some((node) => node.id === member.node_id);
    const failures = alive.flatMap((node) => node.failures);
    this.#served = new Set(deployments.filter((each) => each.state === "ready" || this.#served.has(each.model)).map((each) => each.model));

    for (const deployment of deployments) {
      const { model, state, reason, stages } = deployment;
      const isWhole = stages.every((stage) => stage.members.every(isAlive));
      const isStuck = state === "waiting" || state === "standby";
      const failure = failures.find((each) => each.model === model);
      const followsLoss = this.#served.has(model) && alive.length < nodes.length;
      const why = failure ? `A node can't load it: ${failure.reason}` : withoutByteCounts(reason);
      deployment.why = isStuck ? why : "";
      if (!isWhole) deployment.phase = "recovering";
      else if (state === "waiting" && failure) deployment.phase = "failed";
      else if (state === "waiting" && reason.includes("does not fit")) deployment.phase = "too large";
      else if (state !== "ready" && !isStuck && followsLoss) deployment.phase = "recovering";
      else deployment.phase = state;
    }
  }
}

/** The deployment that speaks for a model, which is ready if any of its replicas is. */
export function deploymentOf(name, deployments) {
  const replicas = deployments.filter((each) => each.model === name);
  return replicas.find((each) => each.phase === "ready") ?? replicas[0];
}

/** The phase of a model in `/cluster/models`. */
export function phaseOf(model, deployments) {
  const deployment = deploymentOf(model.model, deployments);
  if (!deployment) return "unloaded";
  return model.unloading ? "unloading" : deployment.phase;
}

/** The share of a deployment's layers that have been fetched and loaded. */
export const loadedShare = ({ stages, layers }) =>
  stages.reduce((sum, stage) => sum + stage.loaded * (stage.end - stage.start), 0) / layers;
