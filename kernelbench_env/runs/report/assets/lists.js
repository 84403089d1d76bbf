// The pages that are tables: problems, samples, suspicious samples and settings.

const lettered = (name, run) => (comparing ? `${name} ${run.letter}` : name);
const sampleLink = (sample) => link("sample", { run: sample.run.index, number: sample.number });

function problemsPage() {
  const figures = runs.map((run) => new Map(summary(run).problems.map((problem) => [problem.id, problem])));
  const ids = [...new Set([...figures.flatMap((one) => [...one.keys()]), ...runs.flatMap((run) => Object.keys(run.left_out))])];
  const value = (run, key) => (id) => figures[run.index].get(id)?.[key];
  const perRun = (name, key, show) => runs.map((run) => ({ name: lettered(name, run), value: value(run, key), show }));
  const reason = (id) => runs.map((run) => Object.hasOwn(run.left_out, id) && run.left_out[id]).find(Boolean);
  const named = (name, id) => [name, reason(id) && el("div", { class: "muted" }, `Left out: ${reason(id)}`)];
  const change = (id) => {
    const [a, b] = runs.map((run) => value(run, "correctness")(id));
    return a == null || b == null ? null : b - a;
  };
  const signed = orDash((x) => el("span", { style: x !== 0 && tint(x > 0 ? "correct" : "cheated") }, `${x > 0 ? "+" : ""}${(100 * x).toFixed(1)}`));
  const columns = [
    { name: "Problem", text: true, value: (id) => id },
    { name: "Name", text: true, value: (id) => problemOf(id)?.name, show: named },
    ...perRun("Samples", "samples", count),
    ...perRun("Correct", "correctness", percent),
    ...(comparing ? [{ name: "B − A, points", value: change, show: signed }] : perRun("fast_1", "fast_1", percent)),
    ...perRun("Mean reward", "mean_reward", decimal),
    ...perRun("Best speedup", "best_speedup", times),
    ...(hasOwn ? perRun("Best own speedup", "best_own_speedup", times) : []),
  ];
  if (!comparing) {
    const mix = (_, id) => statusMix(value(runs[0], "statuses")(id) ?? {});
    columns.push({ name: "Statuses", text: true, value: (id) => Object.keys(value(runs[0], "statuses")(id) ?? {})[0], show: mix });
  }
  ids.sort(collator.compare);
  const draw = (state) =>
    table(columns, ids.filter((id) => matches(state, id, problemOf(id)?.name)), (id) => problemOf(id) && link("problem", { id }));
  return [el("h1", {}, "Problems"), filtered((tell) => searchBox("Find a problem", tell("find")), draw)];
}

function sampleTable(samples, { withProblem = true, withReason = false } = {}) {
  const field = (name, key, rest) => ({ name, value: (sample) => sample[key], ...rest });
  const columns = [
    field("Sample", "number", { show: (number) => `#${number}` }),
    comparing && { name: "Run", text: true, value: (sample) => sample.run.letter, show: (letter, sample) => [dot(sample.run), letter] },
    withProblem && field("Problem", "problem", { text: true, show: (id) => [id, " ", el("span", { class: "muted" }, problemOf(id).name)] }),
    field("Status", "status", { text: true, show: pill }),
    withReason && field("Why it is listed", "suspicion", { text: true }),
    field("Speedup", "speedup", { show: times }),
    hasOwn && field("Own speedup", "own_speedup", { show: times }),
    field("Reward", "reward", { show: decimal }),
    field("Turn", "turn"),
    field("Step", "step"),
    field("Tokens", "tokens", { show: count }),
  ].filter(Boolean);
  const statuses = [...new Set(samples.map((sample) => sample.status))].sort();
  const controls = (tell) => [
    withProblem && searchBox("Find a problem", tell("find")),
    choice("Status", [["", "Every status"], ...statuses.map((status) => [status, status])], route().status, tell("status")),
    comparing && choice("Run", [["", "Both runs"], ...runs.map((run) => [run.letter, `${run.letter}: ${run.name}`])], route().only, tell("only")),
  ];
  const wanted = (state) => (sample) =>
    (!state.status || sample.status === state.status) &&
    (!state.only || sample.run.letter === state.only) &&
    (!state.find || matches(state, sample.problem, problemOf(sample.problem).name));
  return filtered(controls, (state) => table(columns, samples.filter(wanted(state)), sampleLink));
}

const samplesPage = () => [el("h1", {}, "Samples"), sampleTable(chosenSamples())];
const suspicious = () => chosenSamples().filter((sample) => sample.suspicion);

function suspiciousPage() {
  const intro = "Cheats that the judge caught, and correct kernels that are fast enough to deserve a reading.";
  const list = suspicious().length ? sampleTable(suspicious(), { withReason: true }) : card(null, null, empty("Nothing suspicious."));
  return [el("div", {}, el("h1", {}, "Suspicious"), el("div", { class: "muted" }, intro)), list];
}

function problemPage({ id }) {
  const problem = problemOf(id);
  if (!problem) return empty("There is no such problem in this report.");
  return [
    el("h1", {}, problem.id, " ", el("span", { class: "muted" }, problem.name)),
    problem.prompt && folded("Prompt", problem.prompt),
    sampleTable(chosenSamples().filter((sample) => sample.problem === id), { withProblem: false }),
  ];
}

function settingsPage() {
  const all = runs.map((run) => ({ ...run.facts, ...run.settings }));
  const differs = (key) => all.some((one) => one[key] !== all[0][key]);
  const keys = [...new Set(all.flatMap(Object.keys))].sort((a, b) => differs(b) - differs(a));
  const columns = [
    { name: "Setting", text: true, value: (key) => key, show: (key) => (differs(key) ? el("b", {}, key) : key) },
    ...runs.map((run) => ({ name: lettered("Value", run), text: true, value: (key) => all[run.index][key] })),
  ];
  const draw = (state) => table(columns, keys.filter((key) => matches(state, key)));
  return [el("h1", {}, comparing ? "Settings, differences first" : "Settings"), filtered((tell) => searchBox("Find a setting", tell("find")), draw)];
}
