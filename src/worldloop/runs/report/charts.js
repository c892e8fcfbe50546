const COLOURS = ["#3573e0", "#e0782b", "#239b63", "#b052cc", "#d6455b", "#2a9fb0", "#98861f"];
const DASHES = ["none", "5 2", "1.5 2"];
const BOX = { width: 280, height: 150, left: 44, right: 10, top: 12, bottom: 18 };

const colourOf = (index) => COLOURS[index % COLOURS.length];

const dashOf = (index) => DASHES[Math.floor(index / COLOURS.length) % DASHES.length];

function ticks(low, high) {
  const rough = (high - low) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

const short = (value) =>
  value !== 0 && Math.abs(value) < 1e-3 ? Number(value.toPrecision(2)).toExponential() : String(Number(value.toPrecision(3)));

function extent(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return low === high ? [low - 1, high + 1] : [low, high];
}

const pointOf = ([step, mean, low, high, first, last, minimum, maximum, peak]) => ({
  step, mean, low, high, first, last, peak, isSmoothed: first !== undefined, minimum: minimum ?? low, maximum: maximum ?? high,
});

const KINDS = { line: "training", dots: "validation", tests: "test" };

function readingOf(point) {
  if (!point.isSmoothed) return `${short(point.mean)} at step ${point.step}, in ${KINDS[point.kind]}`;
  const mean = `${short(point.mean)} is the mean of steps ${point.first} to ${point.last}, in ${KINDS[point.kind]}`;
  return `${mean}. Their maximum is ${short(point.maximum)}, at step ${point.peak}`;
}

function smoothingNote(points) {
  const smoothed = points.filter((point) => point.isSmoothed);
  if (!smoothed.length) return null;
  const width = smoothed[0].last - smoothed[0].first + 1;
  const top = points.reduce((best, point) => (point.maximum > best.maximum ? point : best));
  const maximum = `Maximum: ${short(top.maximum)} at step ${top.peak ?? top.step}.`;
  return html("div", { class: "smoothed" }, `Smoothed over ${width} steps, with bars from their minimum to their maximum. ${maximum}`);
}

function faultNote(series, arms) {
  const notes = series
    .filter((one) => one.fault_count)
    .map(({ faults, fault_count: count, index }) => {
      const more = count > 1 ? ` and ${whole(count - 1)} more` : "";
      return `at step ${faults[0]}${more}${arms.length > 1 ? ` of ${arms[index].name}` : ""}`;
    });
  return notes.length ? html("div", { class: "fault bad" }, `× NaN or infinite ${notes.join("; ")}.`) : null;
}

// `stage` is the index of the stage to zoom to, or -1. `shown` are the indices of arms.
function chart(spec, arms, shown, stage) {
  const series = shown.map((index) => {
    const own = (spec.zoomed[stage] ?? spec.series)[index];
    const points = Object.keys(KINDS).flatMap((kind) => own[kind].map((point) => ({ ...pointOf(point), kind, index })));
    return { ...own, points, index };
  });
  const [points, faults] = [series.flatMap((one) => one.points), series.flatMap((one) => one.faults)];
  if (!points.length && !faults.length) return null;
  const [x0, x1] = extent([...points.map((point) => point.step), ...faults]);
  const [y0, y1] = spec.share ? [0, 1] : extent([0, ...points.flatMap((point) => [point.minimum, point.maximum])]);
  const floor = BOX.height - BOX.bottom;
  const x = (step) => BOX.left + ((step - x0) / (x1 - x0)) * (BOX.width - BOX.left - BOX.right);
  const y = (value) => floor - ((value - y0) / (y1 - y0)) * (floor - BOX.top);

  function curve({ points, index }) {
    const [stroke, banded] = [colourOf(index), arms[index].seeds > 1];
    const line = points.filter((point) => point.kind === "line");
    const path = (figure) => line.map((point) => `${x(point.step)},${y(point[figure])}`);
    const bars = points.filter((point) => point.isSmoothed).map((point) => `M${x(point.step)},${y(point.minimum)}V${y(point.maximum)}`);
    const marker = ({ step, mean, kind }) =>
      kind === "tests"
        ? svg("rect", { class: "test", x: x(step) - 3, y: y(mean) - 3, width: 6, height: 6, stroke })
        : svg("circle", { cx: x(step), cy: y(mean), r: 2.4, fill: stroke });
    return [
      bars.length > 0 && svg("path", { class: "range", d: bars.join(""), stroke }),
      banded && svg("polygon", { points: [...path("low"), ...path("high").reverse()].join(" "), fill: stroke, opacity: 0.15 }),
      svg("polyline", { points: path("mean").join(" "), fill: "none", stroke, "stroke-width": 1.2, "stroke-dasharray": dashOf(index) }),
      points
        .filter((point) => point.kind !== "line" || line.length === 1)
        .map((point) => [banded && svg("line", { x1: x(point.step), x2: x(point.step), y1: y(point.low), y2: y(point.high), stroke }), marker(point)]),
    ];
  }

  const plot = svg(
    "svg",
    { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": spec.title },
    ticks(y0, y1).map((value) => [
      svg("line", { class: "grid", x1: x(x0), x2: x(x1), y1: y(value), y2: y(value) }),
      svg("text", { x: BOX.left - 5, y: y(value) + 3, "text-anchor": "end" }, short(value)),
    ]),
    ticks(x0, x1)
      .filter(Number.isInteger)
      .map((step) => svg("text", { class: "step", x: x(step), y: BOX.height - 4, "text-anchor": "middle" }, String(step))),
    spec.stages
      .filter(([step]) => x0 < step - 1 && step < x1)
      .map(([step, name]) => [
        svg("line", { class: "stage", x1: x(step), x2: x(step), y1: BOX.top, y2: floor }),
        svg("text", { x: x(step), y: BOX.top - 3, "text-anchor": "middle" }, name),
      ]),
    series.map(curve),
    faults.map((step) => svg("path", { class: "fault", d: `M${x(step) - 3},${BOX.top - 3}l6,6m0,-6l-6,6m3,-3V${floor}` })),
  );

  const reading = html("output", { class: "reading" });
  function read(event) {
    const box = plot.getBoundingClientRect();
    const [px, py] = [event.clientX - box.left, event.clientY - box.top].map((at) => (at * BOX.width) / box.width);
    // A smoothed point is as near as its bar, so that a spike can be pointed at.
    const rise = (point) => (point.isSmoothed ? Math.max(y(point.maximum) - py, py - y(point.minimum), 0) : y(point.mean) - py);
    const distance = (point) => Math.hypot(x(point.step) - px, rise(point));
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    reading.textContent = readingOf(nearest) + (arms.length > 1 ? `: ${arms[nearest.index].name}` : "");
  }
  for (const name of points.length ? ["pointermove", "pointerdown"] : []) plot.addEventListener(name, read);
  // A finger leaves as soon as it is lifted, before the reading could be seen.
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || reading.replaceChildren());
  const caption = html("figcaption", { class: "faint" }, faultNote(series, arms), `${spec.shows}. Healthy: ${spec.healthy}.`, smoothingNote(points));
  return html("figure", { class: "card" }, html("h3", {}, spec.title), plot, reading, caption);
}

// The sections of learning curves, of the reward's parts and of health. One legend and one zoom serve all three.
function curves({ arms, stages, learning, rewards, health }) {
  const boxes = arms.map(() => html("input", { type: "checkbox" }));
  const grids = [learning, rewards, health].map((specs) => [specs, html("div", { class: "charts" })]);
  const zoom = select("stage", [["", "all"], ...stages]);

  function draw() {
    arms.forEach((arm, index) => (boxes[index].checked = !address.getAll("hide").includes(arm.name)));
    const shown = [...arms.keys()].filter((index) => boxes[index].checked);
    for (const [specs, grid] of grids) {
      const charts = specs.map((spec) => chart(spec, arms, shown, stages.indexOf(zoom.value))).filter(Boolean);
      refill(grid, charts.length ? charts : html("div", { class: "faint" }, "Nothing was logged for this choice."));
    }
  }

  for (const box of boxes) {
    box.addEventListener("change", () => {
      changeAddress({ at: "curves", hide: arms.filter((_, index) => !boxes[index].checked).map((arm) => arm.name) });
      draw();
    });
  }
  const notice = followAddress("curves", { stage: zoom }, draw);
  const sample = (index) =>
    svg("svg", { viewBox: "0 0 22 8" }, svg("line", { x2: 22, y1: 4, y2: 4, stroke: colourOf(index), "stroke-width": 2.5, "stroke-dasharray": dashOf(index) }));
  const legend = arms.map((arm, index) => html("label", {}, boxes[index], sample(index), arm.name));
  const key = [
    "By step. Lines are training, dots are validation, and squares are tests.",
    arms.some((arm) => arm.seeds > 1) && " All are means over seeds, and a band runs from the lowest seed to the highest.",
    sum(arms.map((arm) => arm.seeds)) > 1 && stages.length > 1 && " For held-out points from before RL, zoom to their stage.",
  ];
  const controls = [
    html("div", { class: "controls" }, stages.length > 1 && html("label", {}, "Zoom to stage ", zoom), html("span", { class: "faint" }, key)),
    notice,
    arms.length > 1 && html("div", { class: "controls legend" }, legend),
  ];
  const [first, second, third] = grids.map(([specs, grid]) => (specs.length ? [grid] : []));
  return { curves: first.length ? [...controls, ...first] : [], rewards: second, health: third };
}
