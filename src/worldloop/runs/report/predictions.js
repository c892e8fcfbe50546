const DIFF_SIGNS = { same: "  ", predicted: "− ", true: "+ " };
const CONTEXT_LINES = 3;
const CHANGED_LINES = 30;
const MOST_LINES = 120;
const PAGE_SIZE = 50;
const TOOL_FIGURES = {
  replay_coverage: "replayed",
  new_call_exact: "model, on new calls",
  simulator_exact: "simulator",
  own_history_exact: "on its own history",
  nearest_turn_baseline: "nearest turn",
};
const TOOL_NOTE =
  "Replayed is the share of calls that the training logs answer. The other columns are the shares that are exactly right: for the model on calls that " +
  "the logs lack, for replay with the model, for earlier turns that are simulated too, and for a copy of the most similar logged call.";

const lineView = ([kind, ...pieces]) => html("div", { class: kind }, DIFF_SIGNS[kind], marked(pieces, foldedText));

const foldedLines = (count, content) =>
  foldButton(counted(count, "more line"), (button) => button.replaceWith(html("span", { class: "opened" }, content())));

// A long run of lines of one kind shows its ends. Each fold is a button that opens it.
function diffView(lines) {
  const runs = [];
  for (const line of lines) runs.at(-1)?.[0][0] === line[0] ? runs.at(-1).push(line) : runs.push([line]);
  const single = (line) => ({ count: 1, view: () => lineView(line) });
  const rows = runs.flatMap((run) => {
    const ends = run[0][0] === "same" ? CONTEXT_LINES : CHANGED_LINES;
    if (run.length <= 2 * ends + 2) return run.map(single);
    const middle = run.slice(ends, -ends);
    const fold = { count: middle.length, view: () => foldedLines(middle.length, () => middle.map(lineView)) };
    return [...run.slice(0, ends).map(single), fold, ...run.slice(-ends).map(single)];
  });
  const views = (some) => some.map((row) => row.view());
  const rest = rows.slice(MOST_LINES);
  const more = rest.length > 0 && foldedLines(sum(rest.map((row) => row.count)), () => views(rest));
  return html("pre", { class: "diff" }, views(rows.slice(0, MOST_LINES)), more);
}

const diffTexts = (lines) => lines.map(([, ...pieces]) => pieces.join(""));

const diffLegend = () =>
  html("span", { class: "faint" }, html("span", { class: "bad" }, "− predicted"), "  ", html("span", { class: "good" }, "+ true"));

const bounded = (mean, interval, digits = 2) => [
  html("strong", {}, fixed(mean, digits)),
  html("span", { class: "faint" }, ` ${interval.map((bound) => fixed(bound, digits)).join("–")}`),
];

// One column for each of `parts`, which are pairs of a name and its measures.
function measureTable(heading, parts) {
  const names = [...new Set(parts.flatMap(([, measures]) => Object.keys(measures)))];
  const cell = (measure) => (measure ? html("span", { title: `of ${measure.count}` }, bounded(measure.mean, measure.interval)) : "–");
  const rows = names.map((name) => [name.replaceAll("_", " "), ...parts.map(([, measures]) => cell(measures[name]))]);
  return names.length ? [html("div", { class: parts.length > 1 ? "card records" : "card" }, table([heading, ...parts.map(([name]) => name)], rows))] : [];
}

function benchTables({ name, summary }) {
  if (!summary?.overall) return [];
  const parts = Object.entries(summary.domains);
  if (parts.length > 1) parts.push(["overall", summary.overall]);
  const card = (headings, rows) => html("div", { class: "card records" }, table(headings, rows));
  const failed = (part) => part.rubric?.failed ?? part.no_prediction;
  const counts = parts.map(([domain, part]) => [domain, ...[part.rows, part.trajectories, failed(part), part.no_prediction, part.cut].map(String)]);
  const rubrics = parts
    .filter(([, part]) => part.rubric)
    .map(([domain, { rubric }]) => [domain, bounded(rubric.score, rubric.interval, 1), fixed(rubric.official, 1)]);
  const depths = (summary.drift ?? []).map((row) => [
    String(row.depth),
    String(row.trajectories),
    ...["exact", "similarity"].flatMap((figure) =>
      [row.true_history, row.own_history].map((arm) => bounded(arm[figure].mean, arm[figure].interval)),
    ),
  ]);
  const arms = ["exact", "similarity"].flatMap((figure) => [`${figure}, true history`, `${figure}, own history`]);
  const figure = (measure) => (measure ? html("span", { title: `of ${measure.count}` }, bounded(measure.mean, measure.interval)) : "–");
  const tools = Object.entries(summary.tools ?? {}).map(([tool, { rows, measures }]) => [
    tool,
    String(rows),
    ...Object.keys(TOOL_FIGURES).map((key) => figure(measures[key])),
  ]);
  return [
    ...(tools.length ? [card(["Tool", "held-out calls", ...Object.values(TOOL_FIGURES)], tools), html("p", { class: "faint" }, TOOL_NOTE)] : []),
    card([summary.world_model ?? name, "rows", "trajectories", "failed", "of those, no prediction", "truncated"], counts),
    ...measureTable("With no judge", parts.map(([domain, part]) => [domain, part.measures])),
    ...(rubrics.length ? [card(["Rubric, from 0 to 100", "score, with failed rows as 0", "official script's, without failed rows"], rubrics)] : []),
    ...(depths.length ? [card(["Drift: depth", "trajectories", ...arms], depths)] : []),
  ];
}

const verdictOf = (row) => (row.failure ? "failed" : row.measures.exact ? "exact" : "different");

function comparisonView(row) {
  const figures = [`similarity ${fixed(row.measures.similarity)}`, row.rubric !== null && `rubric ${fixed(100 * row.rubric, 0)}`];
  const link = html("a", { href: `#${new URLSearchParams({ at: "predictions", prediction: row.address })}` }, "link");
  return html(
    "div",
    { class: "card comparison" },
    html(
      "h3",
      {},
      html("span", { class: verdictOf(row) === "exact" ? "good" : "bad" }, verdictOf(row), row.failure && `: ${row.failure}`),
      html("span", { class: "faint" }, ` ${[row.run, row.domain, row.id, `turn ${row.turn}`, ...figures].filter(Boolean).join(" · ")} · `, link),
    ),
    pre(foldedText(row.action)),
    row.diff.length > 0 && diffView(row.diff),
    row.error && html("div", { class: "bad" }, String(row.error)),
    row.weaknesses?.length ? html("div", { class: "faint" }, `The judge: ${[row.weaknesses].flat().join(" ")}`) : null,
  );
}

const worseFirst = (one, other) => one.rank.map((value, index) => value - other.rank[index]).find(Boolean) ?? 0;

function predictionBrowser(runs) {
  const several = runs.length > 1;
  const inFileOrder = runs.flatMap((run) =>
    run.predictions
      .map((row) => ({ ...row, run: several && run.name, address: `${several ? `${run.name}/` : ""}${row.line}` }))
      .sort((one, other) => one.line - other.line),
  );
  if (!inFileOrder.length) return [];
  const orders = { worst: inFileOrder.toSorted(worseFirst), file: inFileOrder };
  const controls = {
    domain: select("domain", ["all", ...new Set(inFileOrder.map((row) => row.domain))]),
    verdict: select("verdict", ["all", "different", "exact", "failed"]),
    order: select("order", [["worst", "worst first"], ["file", "as in the file"]]),
    find: searchBox("find", "Search the predictions"),
  };
  const { domain, verdict, order, find } = controls;
  const holds = searcher((row) => [row.id, row.action, diffTexts(row.diff), row.error, row.weaknesses]);
  const [list, more] = [html("div"), html("button", { id: "more" })];
  let matching = [];

  function showMore() {
    const from = list.children.length;
    list.append(...matching.slice(from, from + PAGE_SIZE).map(comparisonView));
    more.disabled = list.children.length === matching.length;
    more.textContent = `${whole(list.children.length)} of ${whole(matching.length)} shown${more.disabled ? "" : "; show more"}`;
    highlight("found-predictions", list, find.value);
  }

  const linked = html("div", { class: "linked" });
  function draw() {
    const fits = (row) => ["all", row.domain].includes(domain.value) && ["all", verdictOf(row)].includes(verdict.value);
    matching = orders[order.value].filter((row) => fits(row) && holds(row, find.value));
    const wanted = address.get("prediction");
    const row = inFileOrder.find((one) => one.address === wanted);
    const missing = html("p", { class: "notice bad" }, `The address names the prediction "${wanted}", which this page does not hold.`);
    refill(linked, wanted !== null && (row ? comparisonView(row) : missing));
    list.replaceChildren();
    showMore();
  }

  more.addEventListener("click", showMore);
  // A fold that has just been opened may hold what was searched for.
  list.addEventListener("click", () => highlight("found-predictions", list, find.value));
  const notice = followAddress("predictions", controls, draw, () => ({ prediction: null }));
  const samples = runs
    .filter((run) => run.predictions.length < run.prediction_count)
    .map((run) => {
      const share = `the worst ${whole(run.predictions.length)} of ${counted(run.prediction_count, "prediction")}`;
      return html("p", { class: "sample faint" }, `This page holds ${share}${several ? ` of ${run.name}` : ""}. comparisons.jsonl has them all.`);
    });
  const labels = [html("label", {}, "Domain ", domain), html("label", {}, "Show ", verdict), html("label", {}, "Order ", order)];
  return [html("div", { class: "controls" }, labels, find, diffLegend()), notice, ...samples, linked, list, more];
}
