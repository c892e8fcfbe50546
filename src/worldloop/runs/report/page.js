const FAILED = "Failed means that it could not be scored, because an environment, a model or a judge gave no result. A wrong answer has not failed.";

function scoreRows(run) {
  if (run.summary?.model) {
    const { model, env, split, plans, by_env: parts } = run.summary;
    const looking = plans ? `, ${plans.count} plans by ${plans.choose}` : "";
    const rows = parts ? [...Object.entries(parts), ["average", run.summary]] : [[env, run.summary]];
    return rows.map(([name, row]) => [`${model} on ${name}, ${split}${looking}`, row]);
  }
  const tests = run.summary?.tests ?? run.tests;
  return tests.flatMap((row) => {
    const name = `${row.stage}, step ${row.step}${row.kind.replace("test", "").replace("_", ", ")}`;
    return [[name, row], ...Object.entries(row.by_env ?? {}).map(([env, scores]) => [`${name}: ${env}`, scores])];
  });
}

function controlRows(run) {
  const names = { constant: "best constant answer or fixed policy", blank_images: "images blanked", shuffled_frames: "frames shuffled", muted_audio: "audio muted" };
  return Object.entries(run.summary?.controls ?? {}).flatMap(([kind, row]) => {
    const name = [`control: ${names[kind]}`, row.policy && [" (", foldedText(row.policy), ")"]];
    return [[name, row], ...Object.entries(row.by_env ?? {}).map(([env, scores]) => [`control: ${names[kind]}: ${env}`, scores])];
  });
}

function scores(runs) {
  const metrics = new Set(runs.flatMap(scoreRows).map(([, row]) => row.metric));
  const title = metrics.size === 1 ? [...metrics][0] : "score";
  const rows = runs.flatMap((run) =>
    [...scoreRows(run), ...controlRows(run)].map(([name, row]) => [
      [runs.length > 1 && `${run.name}: `, name, row.held_out === false && " (not held out)"],
      [html("strong", {}, fixed(row.score, 3)), row.metric === title || row.metric === "mixed" ? "" : ` ${row.metric}`],
      row.score_interval.map((bound) => fixed(bound)).join(" to "),
      ...[row.metric === "loss" ? null : row.mean_reward, row.state_accuracy, row.prediction_accuracy, row.well_formed].map((value) => fixed(value)),
      ...[row.episodes, row.errors].map(String),
    ]),
  );
  const headings = ["", title, "95% interval", "task reward", "state accuracy", "prediction accuracy", "valid format"];
  const others = (row) => Object.fromEntries(Object.entries(row.measures ?? {}).filter(([name]) => !metrics.has(name)));
  const measured = (run) => scoreRows(run).map(([name, row]) => [name, others(row)]);
  const categorised = (run) => scoreRows(run).map(([name, row]) => [name, row.by_category ?? {}]);
  const tables = [
    ...(rows.length ? [html("div", { class: "card records" }, table([...headings, "episodes", "failed"], rows))] : []),
    ...runs.flatMap((run) => [
      ...measureTable(runs.length > 1 ? run.name : "", measured(run)),
      ...measureTable(runs.length > 1 ? `${run.name}, by category` : "By category", categorised(run)),
      ...benchTables(run),
    ]),
  ];
  return tables.length ? [...tables, html("p", { class: "faint" }, FAILED)] : [];
}

const faults = (runs) =>
  runs
    .filter((run) => run.not_finite.length)
    .map((run) => {
      const metric = ({ name, first, count }) => `${name} at step ${first}${count > 1 ? ` and ${whole(count - 1)} more` : ""}`;
      return html("p", { class: "card bad", role: "alert" }, `NaN or infinite in ${run.name}: ${run.not_finite.map(metric).join("; ")}.`);
    });

const recipes = (runs) =>
  runs
    .filter((run) => run.recipe)
    .map((run) => html("details", { class: "card" }, html("summary", {}, run.name), pre(run.recipe)));

const folded = (title, content) => (content.length ? [html("details", {}, html("summary", {}, title), content)] : []);

const data = JSON.parse(document.getElementById("data").textContent);
const sections = {
  faults: [...faults(data.runs), ...data.notes.map((note) => html("p", { class: "note bad" }, note))],
  comparison: comparisonTables(data),
  scores: data.comparison && data.runs.length > 3 ? folded("For each run", scores(data.runs)) : scores(data.runs),
  ...curves(data),
  predictions: predictionBrowser(data.runs),
  episodes: episodeBrowser(data.runs),
  recipes: data.runs.length > 3 ? folded("For each run", recipes(data.runs)) : recipes(data.runs),
};
for (const [id, content] of Object.entries(sections)) {
  const section = document.getElementById(id);
  section.hidden = !content.length;
  fill(section, {}, content);
}
scrollToAddress();
