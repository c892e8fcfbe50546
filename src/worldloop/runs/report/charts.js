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

// A point is a step, and the mean, the lowest and the highest of the seeds. `shown` are the indices of arms.
function chart(spec, arms, shown) {
  const series = shown.map((index) => ({ ...spec.series[index], index }));
  const points = series.flatMap(({ line, dots, index }) => [...line, ...dots].map((point) => [...point, index]));
  if (!points.length) return null;
  const [x0, x1] = extent(points.map((point) => point[0]));
  const [y0, y1] = spec.share ? [0, 1] : extent([0, ...points.flatMap((point) => point.slice(1, 4))]);
  const floor = BOX.height - BOX.bottom;
  const x = (step) => BOX.left + ((step - x0) / (x1 - x0)) * (BOX.width - BOX.left - BOX.right);
  const y = (value) => floor - ((value - y0) / (y1 - y0)) * (floor - BOX.top);

  const plot = svg(
    "svg",
    { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": spec.title },
    ticks(y0, y1).map((value) => [
      svg("line", { class: "grid", x1: x(x0), x2: x(x1), y1: y(value), y2: y(value) }),
      svg("text", { x: BOX.left - 5, y: y(value) + 3, "text-anchor": "end" }, short(value)),
    ]),
    ticks(x0, x1)
      .filter(Number.isInteger)
      .map((step) => svg("text", { x: x(step), y: BOX.height - 4, "text-anchor": "middle" }, String(step))),
    spec.stages
      .filter(([step]) => x0 < step - 1 && step < x1)
      .map(([step, stage]) => [
        svg("line", { class: "stage", x1: x(step), x2: x(step), y1: BOX.top, y2: floor }),
        svg("text", { x: x(step), y: BOX.top - 3, "text-anchor": "middle" }, stage),
      ]),
    series.map(({ line, dots, index }) => {
      const [stroke, banded] = [colourOf(index), arms[index].seeds > 1];
      const path = (column) => line.map((point) => `${x(point[0])},${y(point[column])}`);
      return [
        banded && svg("polygon", { points: [...path(2), ...path(3).reverse()].join(" "), fill: stroke, opacity: 0.15 }),
        svg("polyline", { points: path(1).join(" "), fill: "none", stroke, "stroke-width": 1.2, "stroke-dasharray": dashOf(index) }),
        [...dots, ...(line.length === 1 ? line : [])].map(([step, mean, low, high]) => [
          banded && svg("line", { x1: x(step), x2: x(step), y1: y(low), y2: y(high), stroke }),
          svg("circle", { cx: x(step), cy: y(mean), r: 2.4, fill: stroke }),
        ]),
      ];
    }),
  );

  const caption = html("figcaption", { class: "faint" }, spec.hint);
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const [px, py] = [event.clientX - box.left, event.clientY - box.top].map((at) => (at * BOX.width) / box.width);
    const distance = ([step, value]) => Math.hypot(x(step) - px, y(value) - py);
    const [step, value, , , index] = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    caption.textContent = `${short(value)} at step ${Math.round(step)}${arms.length > 1 ? `: ${arms[index].name}` : ""}`;
  });
  plot.addEventListener("pointerleave", () => caption.replaceChildren(spec.hint));
  return html("figure", { class: "card" }, html("h3", {}, spec.title), plot, caption);
}

// The sections of learning curves and of health, with one legend that chooses the arms of both.
function curves({ arms, learning, health }) {
  const boxes = arms.map(() => html("input", { type: "checkbox", checked: "" }));
  const grids = [learning, health].map((specs) => [specs, html("div", { class: "charts" })]);

  function draw() {
    const shown = [...arms.keys()].filter((index) => boxes[index].checked);
    for (const [specs, grid] of grids) grid.replaceChildren(...specs.map((spec) => chart(spec, arms, shown)).filter(Boolean));
  }

  for (const box of boxes) box.addEventListener("change", draw);
  draw();
  const sample = (index) =>
    svg("svg", { viewBox: "0 0 22 8" }, svg("line", { x2: 22, y1: 4, y2: 4, stroke: colourOf(index), "stroke-width": 2.5, "stroke-dasharray": dashOf(index) }));
  const legend = arms.map((arm, index) => html("label", {}, boxes[index], sample(index), arm.name));
  const bands = arms.some((arm) => arm.seeds > 1) ? " Both are means over seeds, and a band runs from the lowest seed to the highest." : "";
  const key = [
    html("div", { class: "faint" }, `By step. Lines are training; dots are validation.${bands}`),
    ...(arms.length > 1 ? [html("div", { class: "controls legend" }, legend)] : []),
  ];
  return { curves: learning.length ? [...key, grids[0][1]] : [], health: health.length ? [grids[1][1]] : [] };
}
