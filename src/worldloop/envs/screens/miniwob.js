// Runs in each MiniWoB++ page: begins an episode with no time limit, and reads the page.
window.worldloop = {
  async begin(seed) {
    core.endEpisode(0);
    core.EPISODE_MAX_TIME = 2 ** 31 - 1; // the longest that setTimeout takes
    document.activeElement?.blur();
    Math.seedrandom(seed);
    core.startEpisodeReal();
    while (!WOB_TASK_READY) await new Promise((done) => setTimeout(done, 10));
  },

  look(target) {
    const utterance = core.getUtterance();
    const request = utterance.utterance ?? utterance; // Some pages add their parsed goal, which is left behind.
    const leaves = (node) => (node.children?.length ? node.children.flatMap(leaves) : [node]);
    const pair = (a, b) => `(${Math.round(a)}, ${Math.round(b)})`;
    const row = (one) => {
      const text = [one.text, one.value].filter((part) => part !== undefined && part !== "").join(" ");
      const centre = pair(one.left + one.width / 2, one.top + one.height / 2);
      return [one.tag.toLowerCase(), text.replace(/\s+/g, " ").trim(), centre, pair(one.width, one.height)].join("\t");
    };
    const rows = leaves(core.getDOMInfo()).map(row);
    return {
      request,
      table: ["tag\ttext\tposition (center x & y)\tsize (w & h)", ...rows].join("\n"),
      done: WOB_DONE_GLOBAL,
      reward: WOB_RAW_REWARD_GLOBAL,
      target: target && this.pointOn(...target, request),
    };
  },

  // The point of the element that is nearest to its centre, among those that nothing covers.
  pointOn(selector, isQuoted, request) {
    const words = request.match(/"(.*)"/)?.[1];
    const element = [...document.querySelectorAll(selector)].find((one) => !isQuoted || one.textContent === words);
    const box = element?.getClientRects()[0];
    if (!box) return null;
    const offsets = [0, -0.2, 0.2, -0.4, 0.4, -0.48, 0.48];
    const points = offsets.flatMap((a) => offsets.map((b) => [a, b])).sort((p, q) => Math.hypot(...p) - Math.hypot(...q));
    return points
      .map(([a, b]) => [Math.floor(box.left + box.width * (0.5 + a)), Math.floor(box.top + box.height * (0.5 + b))])
      .find(([x, y]) => x < 160 && y < 210 && element.contains(document.elementFromPoint(x, y))) ?? null;
  },
};
