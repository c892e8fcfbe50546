// Runs in each MiniWoB++ page: begins an episode with no time limit, and reads the page.
window.worldloop = {
  // For the tasks that have an expert: the element that solves it, given the words that the request quotes.
  targets: {
    "click-test": () => document.querySelector("#subbtn"),
    "click-test-2": () => document.querySelector("#subbtn"),
    "click-button": (quoted) => [...document.querySelectorAll("button")].find((one) => one.textContent === quoted),
    "click-link": (quoted) => [...document.querySelectorAll(".alink")].find((one) => one.textContent === quoted),
    "click-dialog": () => document.querySelector("button.ui-button"),
    "click-dialog-2": (quoted) => document.querySelectorAll(".ui-dialog button")[["x", "Cancel", "OK"].indexOf(quoted)],
    "focus-text": () => document.querySelector("#tt"),
    "focus-text-2": (_, request) => document.querySelector(`#tt${request.match(/\d/)}`),
  },

  async begin(seed) {
    core.endEpisode(0);
    core.EPISODE_MAX_TIME = 2 ** 31 - 1; // the longest that setTimeout takes
    document.activeElement?.blur();
    Math.seedrandom(seed);
    core.startEpisodeReal();
    while (!WOB_TASK_READY) await new Promise((done) => setTimeout(done, 10));
  },

  look(name) {
    const utterance = core.getUtterance();
    const request = utterance.utterance ?? utterance; // Some pages add their parsed goal, which is left behind.
    const leaves = (node) => (node.children?.length ? node.children.flatMap(leaves) : [node]);
    const pair = (a, b) => `(${Math.round(a)}, ${Math.round(b)})`;
    const row = (one) => {
      const text = [one.text, one.value].filter((part) => part !== undefined && part !== "").join(" ");
      const centre = pair(one.left + one.width / 2, one.top + one.height / 2);
      return [one.tag.toLowerCase(), text.replace(/\s+/g, " ").trim(), centre, pair(one.width, one.height)].join("\t");
    };
    const shown = leaves(core.getDOMInfo());
    const rows = shown.map(row);
    const large = shown.filter((one) => Math.min(one.width, one.height) >= 10); // not a border's handle
    const centres = large.map((one) => [Math.floor(one.left + one.width / 2), Math.floor(one.top + one.height / 2)]);
    const target = this.targets[name];
    return {
      request,
      table: ["tag\ttext\tposition (center x & y)\tsize (w & h)", ...rows].join("\n"),
      done: WOB_DONE_GLOBAL,
      reward: WOB_RAW_REWARD_GLOBAL,
      points: centres.filter(([x, y]) => x >= 0 && y >= 0 && x < 160 && y < 210),
      target: target ? (this.pointOn(target(request.match(/"(.*)"/)?.[1], request)) ?? [0, 0]) : null,
    };
  },

  // The point of the element that is nearest to its centre, among those that nothing covers.
  pointOn(element) {
    const box = element?.getClientRects()[0];
    if (!box) return null;
    const offsets = [0, -0.2, 0.2, -0.4, 0.4, -0.48, 0.48];
    const points = offsets.flatMap((a) => offsets.map((b) => [a, b])).sort((p, q) => Math.hypot(...p) - Math.hypot(...q));
    return points
      .map(([a, b]) => [Math.floor(box.left + box.width * (0.5 + a)), Math.floor(box.top + box.height * (0.5 + b))])
      .find(([x, y]) => x < 160 && y < 210 && element.contains(document.elementFromPoint(x, y))) ?? null;
  },
};
