const COLUMNS = {
  before: "before RL",
  greedy: "greedy",
  validation: "last validation",
  state_accuracy: "state accuracy",
  prediction_accuracy: "prediction accuracy",
};

const withInterval = ({ mean, interval }, write) => [
  html("strong", {}, write(mean)),
  interval && html("span", { class: "faint" }, ` ${interval.map(write).join(" to ")}`),
];

const swatch = (index) => html("span", { style: `color: ${colourOf(index)}` }, "● ");

function comparisonTables({ comparison }) {
  if (!comparison) return [];
  const { arms } = comparison;
  const columns = Object.keys(COLUMNS).filter((key) => arms.some((arm) => arm[key]));
  const rows = arms.map((arm, index) => [
    [swatch(index), arm.name, arm.unfinished ? html("span", { class: "bad" }, ` ${arm.unfinished} unfinished`) : null],
    arm.score ? withInterval(arm.score, (value) => fixed(value, 3)) : "–",
    arm.score ? html("span", { title: `seeds ${arm.seeds.join(", ")}` }, arm.score.values.map((value) => fixed(value)).join(", ")) : "–",
    arm.difference ? withInterval(arm.difference, signed) : "",
    ...columns.map((key) => fixed(arm[key]?.mean)),
    arm.rl_episodes ? whole(arm.rl_episodes.mean) : "–",
  ]);
  const headings = ["", "test score", "by seed", "difference from the first row", ...columns.map((key) => COLUMNS[key]), "RL episodes"];
  const keys = Object.keys(arms[0].settings);
  const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const setting = (arm, key) => (arm.unset.includes(key) ? html("span", { class: "faint" }, "not set") : written(arm.settings[key]));
  const settings = keys.map((key) => [key, ...arms.map((arm) => setting(arm, key))]);
  return [
    html("div", { class: "card records comparing" }, table(headings, rows)),
    ...comparison.notes.map((note) => html("p", { class: "note bad" }, note)),
    html("p", { class: "faint" }, "Means over seeds, with Student's 95% intervals. A difference is taken seed by seed. Choose by validation, not by the test."),
    keys.length
      ? html("details", { class: "card records settings" }, html("summary", {}, `What differs: ${keys.length} of the settings`), table(["", ...arms.map((arm) => arm.name)], settings))
      : null,
  ].filter(Boolean);
}
