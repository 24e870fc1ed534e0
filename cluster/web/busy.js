// Each stage's busy share, from how its counters grow between one status and the next.

const WINDOW_SECONDS = 2; // a peer's counters come once a heartbeat, so a shorter window would flicker

export class Busy {
  #readings = new Map();

  /** Gives each stage of the deployments a `busy`, from 0 to 1. */
  measure(deployments) {
    const before = this.#readings;
    this.#readings = new Map();
    for (const { plan, stages } of deployments) {
      stages.forEach((stage, index) => {
        const readings = [...(before.get(`${plan} ${index}`) ?? []), stage];
        while (readings.length > 2 && stage.age_seconds - readings[1].age_seconds >= WINDOW_SECONDS) readings.shift();
        const seconds = stage.age_seconds - readings[0].age_seconds;
        const share = seconds > 0 ? (stage.busy_seconds - readings[0].busy_seconds) / seconds : 0;
        stage.busy = Math.max(0, Math.min(1, share));
        this.#readings.set(`${plan} ${index}`, readings);
      });
    }
  }
}
