const STATEMENTS = { observation: "state", prediction: "prediction" };
const FIELD_ORDER = ["think", "observation", "reasoning", "prediction", "answer"];

const imageOf = (part) => html("img", { src: `data:image/png;base64,${part.png}`, alt: "observation" });

// Points are in the pixels of the image as the environment gave it, which is `size`. A stored image may be smaller.
function clickedImage(part, clicks) {
  const [width, height] = part.size;
  const mark = ([x, y]) =>
    html("span", { class: "click", title: `${x}, ${y}`, style: `left: ${(100 * x) / width}%; top: ${(100 * y) / height}%` });
  return html("div", { class: "screen" }, imageOf(part), clicks.filter(([x, y]) => x >= 0 && y >= 0 && x < width && y < height).map(mark));
}

// A video plays as the frames that the model was given, each at its own time.
function videoOf({ frames, times, duration }) {
  const [image, clock, button] = [imageOf(frames[0]), html("span", { class: "faint" }), html("button", {}, "Play")];
  const slider = html("input", { type: "range", min: 0, max: frames.length - 1, value: 0, "aria-label": "frame" });
  let timer = null;
  function show(index, playing) {
    clearTimeout(timer);
    image.src = imageOf(frames[index]).src;
    [slider.value, clock.textContent, button.textContent] = [index, `${fixed(times[index])} of ${fixed(duration)} s`, playing ? "Pause" : "Play"];
    timer = playing ? setTimeout(() => show(index + 1, index + 2 < frames.length), 1000 * (times[index + 1] - times[index])) : null;
  }
  button.addEventListener("click", () => show(timer === null && +slider.value === frames.length - 1 ? 0 : +slider.value, timer === null && frames.length > 1));
  slider.addEventListener("input", () => show(+slider.value, false));
  show(0, false);
  return html("div", { class: "video" }, image, html("div", {}, button, slider, clock));
}

function partView(part) {
  if ("wav" in part) return html("audio", { controls: "", src: `data:audio/wav;base64,${part.wav}` });
  return "frames" in part ? videoOf(part) : "png" in part ? imageOf(part) : pre(part.text);
}

function observationView(parts, clicks) {
  const last = clicks && parts.findLast((part) => "png" in part);
  const view = (part) => (part === last ? clickedImage(part, clicks) : partView(part));
  return html("div", {}, parts.map(view));
}

// A statement is green only if it has the full score and nothing in it differs from the truth.
function beliefRow(turn, field) {
  const [[said, truth], accuracy] = [turn.beliefs[field], turn.accuracy[STATEMENTS[field]]];
  const colour = accuracy > 0.999 && said.length + truth.length === 2 ? "good" : accuracy >= 0.7 ? "partly" : "bad";
  const text = (kind, pieces) => html("pre", { class: kind }, marked(pieces));
  return [field, text("said", said), text("truth", truth), html("span", { class: colour }, fixed(accuracy))];
}

// `question` is the episode, if this turn gives the answer that its key is for.
function answerRow(turn, question) {
  const note = (text) => html("div", { class: "faint" }, text);
  const step = turn.results.at(-1);
  const reading = step?.measures.unreadable === undefined ? null : note(`read as ${step.reading ?? "nothing, since it was unreadable"}`);
  if (!question) return ["answer", [pre(turn.fields.answer), turn.actions.length > 0 && note(`executed ${turn.actions.join(", ")}`)], "", ""];
  const key = question.reference.answer ? html("pre", { class: "key" }, question.reference.answer) : note("no key");
  const verdict = html("span", { class: tone(question) }, { solved: "right", unsolved: "wrong" }[outcome(question)]);
  return ["answer", [pre(turn.fields.answer), reading], key, isScored(question) ? "" : verdict];
}

function fieldRows(turn, question) {
  return FIELD_ORDER.flatMap((field) => {
    if (field in turn.beliefs) return [beliefRow(turn, field)];
    if (field === "answer") return field in turn.fields || question ? [answerRow(turn, question)] : [];
    return field in turn.fields ? [[field, pre(turn.fields[field]), "", ""]] : [];
  });
}

// `scale` is the advantage that gets the strongest colour.
function advantageView(tokens, scale) {
  const token = ([text, advantage]) => {
    const strength = Math.round((60 * Math.abs(advantage)) / scale);
    const style = `background: color-mix(in srgb, var(--${advantage > 0 ? "accent" : "bad"}) ${strength}%, transparent)`;
    return html("span", { style, title: signed(advantage) }, text);
  };
  const key = ["Colour is each token's advantage, on a scale from ", token([signed(-scale), -scale]), " to ", token([signed(scale), scale])];
  return [html("pre", { class: "advantages" }, tokens.map(token)), html("div", { class: "faint" }, key)];
}

// A program's turns stand branch by branch, and not in the order of time.
const callNote = ({ number, parent }) =>
  `Call ${number + 1} of the program, which ${parent === null ? "begins a conversation" : `continues turn ${parent + 1}`}`;

function turnView(turn, index, scale, question) {
  const faults = [!turn.well_formed && "malformed", !turn.valid && "invalid action", turn.cut && "truncated at max_tokens"];
  const part = ([name, value]) =>
    html("span", { class: isNotFinite(value) || value < -5e-4 ? "bad" : value > 5e-4 ? "good" : "faint" }, `${name} ${signed(value)}`);
  return html(
    "div",
    { class: "card turn" },
    observationView(turn.observation, turn.clicks),
    html(
      "div",
      {},
      html("h3", {}, `Turn ${index + 1} `, html("span", { class: "bad" }, faults.filter(Boolean).join(", "))),
      turn.call && html("div", { class: "faint call" }, callNote(turn.call)),
      turn.diff
        ? [pre(turn.fields.think), diffView(turn.diff), diffLegend()]
        : table(["", "the agent said", "the truth", "accuracy"], fieldRows(turn, question)),
      html("div", { class: "parts" }, Object.entries(turn.rewards).map(part)),
      turn.advantages && advantageView(turn.advantages, scale),
      html("details", turn.well_formed ? {} : { open: "" }, html("summary", {}, "Raw reply"), pre(turn.reply)),
    ),
  );
}

const chatTurnView = (turn, index) =>
  html("div", { class: "card turn" }, observationView(turn.observation), html("div", {}, html("h3", {}, `The chat's reply ${index + 1}`), pre(turn.reply)));

const isUnchecked = (episode) => episode.reference?.checked === false;

const outcome = (episode) =>
  episode.error ? "failed" : isUnchecked(episode) ? "unchecked" : episode.success ? "solved" : "unsolved";

const isScored = (episode) => episode.metric !== "success" && !episode.error;

const headline = (episode) =>
  isScored(episode) ? `${episode.metric} ${fixed(episode.score, 3)}` : episode.chat && !episode.error ? "chat" : outcome(episode);

const tone = (episode) => (isScored(episode) || isUnchecked(episode) || episode.chat ? "" : episode.success ? "good" : "bad");

const totalReward = (episode) => sum(episode.turns.flatMap((turn) => Object.values(turn.rewards)));

const largestAdvantage = (episodes) =>
  episodes
    .flatMap((episode) => episode.turns.flatMap((turn) => turn.advantages ?? []))
    .filter(([, advantage]) => !isNotFinite(advantage))
    .reduce((most, [, advantage]) => Math.max(most, Math.abs(advantage)), 1e-3);

const episodeView = (episode, scale) => [
  ...episode.turns.map((turn, index) =>
    episode.chat ? chatTurnView(turn, index) : turnView(turn, index, scale, episode.reference && turn === episode.turns.at(-1) && episode),
  ),
  html(
    "div",
    { class: "card turn" },
    observationView(episode.last_observation, episode.turns[0]?.clicks && []),
    html(
      "div",
      {},
      html("h3", { class: tone(episode) }, episode.error ? "failed" : `${headline(episode)}, ${episode.ending.replace("_", " ")}`),
      pre(episode.error),
      !episode.chat && html("div", {}, `Total reward ${signed(totalReward(episode))}`),
      html("details", {}, html("summary", {}, "Instructions"), pre(episode.instructions)),
      episode.history?.length
        ? html("details", {}, html("summary", {}, "Earlier turns"), episode.history.map((message) => pre(message.text)))
        : null,
    ),
  ),
];

const episodeTexts = (episode) => {
  const seen = (parts) => parts.map((part) => part.text);
  return [
    [`${episode.env}, seed ${episode.seed}`, episode.task_key, episode.error, episode.reference?.answer, episode.reference?.category],
    episode.turns.map((turn) => [seen(turn.observation), turn.reply, turn.state_before, turn.state_after, seen(turn.results)]),
    seen(episode.last_observation),
  ];
};

// The episodes of each run, step and source. An episode's address is its set's, and its line in the set's file.
function setsOf(runs) {
  const sets = new Map();
  for (const run of runs) {
    for (const episode of run.episodes) {
      const id = `${runs.length > 1 ? `${run.name}/` : ""}${episode.source}-${episode.step}`;
      const name = `${runs.length > 1 ? `${run.name}: ` : ""}step ${episode.step}, ${episode.source.replace("_", ", ")}`;
      if (!sets.has(id)) sets.set(id, { id, name, episodes: [], stored: episode.stored, played: episode.played ?? episode.stored });
      sets.get(id).episodes.push({ ...episode, set: sets.get(id), address: `${id}.${episode.line}` });
    }
  }
  return [...sets.values()];
}

function setLabel({ name, episodes, played }) {
  const coloured = episodes.some((episode) => episode.turns.some((turn) => turn.advantages));
  const size = episodes.length < played ? `${whole(episodes.length)} of ${whole(played)}` : `all ${whole(episodes.length)}`;
  return `${name}${coloured ? ", with advantages" : ""} (${size})`;
}

function sampleNote(sets) {
  const [held, stored, played] = [(set) => set.episodes.length, (set) => set.stored, (set) => set.played].map((size) => sum(sets.map(size)));
  if (held >= played) return `All ${counted(held, "episode")}.`;
  return `A sample: ${whole(held)} of ${counted(played, "episode")}.${stored > held ? ` ${whole(stored)} are stored on disk.` : ""}`;
}

function setsLeftOut(runs) {
  const lists = runs.flatMap((run) => Object.entries(run.left_out).map(([source, steps]) => [run.name, source, steps]));
  if (!lists.length) return null;
  const line = ([name, source, steps]) =>
    html("div", {}, `${runs.length > 1 ? `${name}: ` : ""}${source.replace("_", ", ")} at step `, foldedText(steps.join(", ")));
  const count = counted(sum(lists.map(([, , steps]) => steps.length)), "stored set");
  return html("details", { id: "left-out" }, html("summary", {}, `Left out to keep this page small: ${count} of episodes`), lists.map(line));
}

function episodeBrowser(runs) {
  const sets = setsOf(runs);
  if (!sets.length) return [];
  const every = sets.flatMap((one) => one.episodes);
  const envs = [...new Set(every.map((episode) => episode.env))];
  const controls = {
    set: select("set", [["all", "all sets"], ...sets.map((one) => [one.id, setLabel(one)])]),
    outcome: select("outcome", ["all", "solved", "unsolved", "failed", ...(every.some(isUnchecked) ? ["unchecked"] : [])]),
    env: select("env", ["all", ...envs]),
    search: searchBox("search", "Search the episodes"),
  };
  const { set, outcome: filter, env, search } = controls;
  const holds = searcher(episodeTexts);
  const [list, detail, status] = [html("div", { class: "list" }), html("div", { class: "detail" }), html("p", { class: "sample faint" })];
  let listed = [];

  function show() {
    const wanted = address.get("episode");
    const episode = wanted === null ? listed[0] : every.find((one) => one.address === wanted);
    listed.forEach((one, index) => list.children[index].setAttribute("aria-current", one === episode));
    if (episode) {
      const link = html("a", { href: `#${addressWith({ at: "episodes", set: set.value, episode: episode.address })}` }, "Link to this episode");
      const heading = html("p", { class: "faint" }, `${episode.set.name} · ${episode.env}, seed ${episode.seed} · `, link);
      refill(detail, heading, episodeView(episode, largestAdvantage(episode.set.episodes)));
    } else if (wanted === null) refill(detail, html("div", { class: "card faint" }, "No episode of this set matches."));
    else refill(detail, html("p", { class: "notice bad" }, `The address names the episode "${wanted}", which this page does not hold.`));
    highlight("found-episodes", detail, search.value);
  }

  function listButton(episode) {
    const task = html("div", { class: "faint" }, `${episode.env}, seed ${episode.seed}`, set.value === "all" && html("div", {}, episode.set.name));
    const button = html("button", {}, html("span", { class: tone(episode) }, headline(episode)), !episode.chat && ` ${signed(totalReward(episode))}`, task);
    button.addEventListener("click", () => {
      changeAddress({ at: "episodes", set: set.value, episode: episode.address });
      show();
    });
    return button;
  }

  function draw() {
    const chosen = sets.filter((one) => ["all", one.id].includes(set.value));
    const fits = (episode) => ["all", outcome(episode)].includes(filter.value) && ["all", episode.env].includes(env.value);
    const matching = every.filter((episode) => fits(episode) && holds(episode, search.value));
    listed = matching.filter((episode) => chosen.includes(episode.set));
    const isFiltered = filter.value !== "all" || env.value !== "all" || search.value;
    const elsewhere = matching.length > listed.length ? `, and ${whole(matching.length - listed.length)} in other sets` : "";
    status.textContent = sampleNote(chosen) + (isFiltered ? ` Matching: ${whole(listed.length)}${elsewhere}.` : "");
    refill(list, listed.map(listButton));
    show();
  }

  set.value = (sets.findLast((one) => one.episodes[0].source === "test") ?? sets.at(-1)).id;
  // The set is always written, since the one that a page opens with changes as a run goes on.
  const notice = followAddress("episodes", controls, draw, () => ({ set: set.value, episode: null }));
  const labels = [html("label", {}, "From ", set), html("label", {}, "Show ", filter), envs.length > 1 && html("label", {}, "In ", env)];
  return [html("div", { class: "controls" }, labels, search), notice, status, setsLeftOut(runs), html("div", { class: "browser" }, list, detail)];
}
