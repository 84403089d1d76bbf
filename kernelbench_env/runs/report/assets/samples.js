// The lists of samples. A sample's address names the list that it was opened from, so its page can step along it.

const FIND_SAMPLES = "Find a problem, text or #sample";
const LISTS = new Map([
  ["samples", { title: () => "Samples", holds: () => true }],
  ["suspicious", { title: () => "Suspicious", holds: (sample) => sample.suspicion }],
  ["problem", { title: (state) => state.id, holds: (sample, state) => sample.problem === state.id }],
]);

const listState = ({ id, find, status, message, only, sort, order }) => ({ id, find, status, message, only, sort, order });
const sampleLink = (sample, list, from) => link("sample", { run: sample.run.index, number: sample.number, list, from, ...listState(route()) });
const placeOf = (sample) => `${sample.run.letter}${sample.number}`;
const problemName = (sample) => sample.run.problems.get(sample.problem).name;
const textOf = (sample) => [sample.problem, problemName(sample), sample.status, sample.feedback, sample.message, sample.suspicion].join(" ");

function listed(list, state) {
  const found = search(state.find);
  return chosenSamples().filter(
    (sample) =>
      LISTS.get(list).holds(sample, state) &&
      (!state.status || sample.status === state.status) &&
      (!state.message || sample.message === state.message) &&
      (!state.only || !comparing || sample.run.letter === state.only) &&
      (!state.find || found(textOf(sample), sample.problem, sample.number)),
  );
}

function sampleColumns(list) {
  const field = (name, key, rest) => ({ name, value: (sample) => sample[key], ...rest });
  const brief = (text) => el("div", { class: "brief muted", title: text }, text);
  return [
    field("Sample", "number", { show: (number) => `#${number}` }),
    comparing && { name: "Run", text: true, value: (sample) => sample.run.letter, show: (letter, sample) => [dot(sample.run), letter] },
    list !== "problem" &&
      field("Problem", "problem", { text: true, wrap: true, show: (id, sample) => [id, " ", el("span", { class: "muted" }, problemName(sample))] }),
    field("Status", "status", { text: true, show: pill }),
    list === "suspicious" && field("Why it is listed", "suspicion", { text: true, wrap: true }),
    field("Speedup", "speedup", { show: times }),
    hasOwn && field("Own speedup", "own_speedup", { show: times }),
    field("Reward", "reward", { show: decimal }),
    field("Turn", "turn"),
    field("Step", "step"),
    field("Tokens", "tokens", { show: count }),
    list !== "suspicious" && field("Feedback", "feedback", { text: true, show: brief }),
  ].filter(Boolean);
}

function sampleTable(list) {
  const { id, status, message, only } = route();
  // A filter that is on is always offered, even where this phase has nothing that passes it.
  const statuses = [...new Set([status, ...listed(list, { id }).map((sample) => sample.status)])].filter(Boolean).sort();
  const clear = (tell) => (event) => {
    event.currentTarget.remove();
    tell("message")(null);
  };
  const controls = (tell) => [
    searchBox(FIND_SAMPLES, tell("find")),
    choice("Status", [["", "Every status"], ...statuses.map((one) => [one, one])], status, tell("status")),
    comparing && choice("Run", [["", "Both runs"], ...runs.map((run) => [run.letter, runName(run)])], only, tell("only")),
    message && el("button", { class: "button chip", title: "Remove this filter", onclick: clear(tell) }, `✕ ${message}`),
  ];
  const draw = (state) =>
    table(sampleColumns(list), listed(list, state), (sample) => sampleLink(sample, list), (sample) => placeOf(sample) === state.at);
  return filtered(controls, draw);
}

const samplesPage = () => [el("h1", {}, "Samples"), sampleTable("samples")];

function suspiciousPage() {
  const intro = "Cheats that the judge caught, and correct kernels that are fast enough to deserve a reading.";
  const list = listed("suspicious", {}).length ? sampleTable("suspicious") : card(null, null, empty("Nothing suspicious."));
  return [pageTitle("Suspicious", intro), list];
}

function problemPage({ id }) {
  const problem = problemOf(id);
  if (!problem) return empty("There is no such problem in this report.");
  const prompts = runs.map((run) => run.problems.get(id)?.prompt);
  const shown = prompts.every((prompt) => prompt === prompts[0])
    ? prompts[0] && folded(comparing ? "Prompt of both runs" : "Prompt", prompts[0])
    : runs.map((run) => prompts[run.index] && folded(`Prompt of ${runName(run)}`, prompts[run.index]));
  return [el("h1", {}, problem.id, " ", el("span", { class: "muted" }, problem.name)), shown, sampleTable("problem")];
}
