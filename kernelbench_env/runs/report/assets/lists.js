// The tables of problems, failures and settings.

const lettered = (name, run) => (comparing ? `${name} ${run.letter}` : name);

function problemsPage() {
  const figures = runs.map((run) => new Map(summary(run).problems.map((problem) => [problem.id, problem])));
  const leftOut = runs.map((run) => new Map(phase() === "train" ? [] : Object.entries(run.left_out)));
  const ids = [...new Set([...figures, ...leftOut].flatMap((one) => [...one.keys()]))].sort(collator.compare);
  const value = (run, key) => (id) => figures[run.index].get(id)?.[key];
  const perRun = (name, key, show) => runs.map((run) => ({ name: lettered(name, run), value: value(run, key), show }));
  const reason = (id) => (run) =>
    leftOut[run.index].has(id) &&
    el("div", { class: "muted" }, `Left out${comparing ? ` of ${run.letter}` : ""}: ${leftOut[run.index].get(id)}`);
  const change = (id) => {
    const [a, b] = runs.map((run) => value(run, "correctness")(id));
    return a == null || b == null ? null : b - a;
  };
  const signed = orDash((x) => el("span", { style: x !== 0 && tint(x > 0 ? "correct" : "cheated") }, `${x > 0 ? "+" : ""}${(100 * x).toFixed(1)}`));
  const columns = [
    { name: "Problem", text: true, value: (id) => id },
    { name: "Name", text: true, wrap: true, value: (id) => problemOf(id)?.name, show: (name, id) => [name, runs.map(reason(id))] },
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
  const draw = (state) => {
    const found = search(state.find);
    return table(columns, ids.filter((id) => found(`${id} ${problemOf(id)?.name ?? ""}`, id)), (id) => problemOf(id) && link("problem", { id }));
  };
  return [el("h1", {}, "Problems"), filtered((tell) => searchBox("Find a problem", tell("find")), draw)];
}

// The samples that did not come out correct, by status and message, commonest first.
function failuresOf(samples) {
  const groups = new Map();
  for (const { run, status, message, problem } of samples) {
    if (message == null) continue;
    const key = `${status} ${message}`;
    if (!groups.has(key)) groups.set(key, { status, message, counts: runs.map(() => 0), problems: new Set() });
    groups.get(key).counts[run.index]++;
    groups.get(key).problems.add(problem);
  }
  return [...groups.values()].sort((a, b) => sum(b.counts) - sum(a.counts));
}

const failureLink = ({ status, message }, find) => link("samples", { status, message, find });

function failuresPage() {
  const columns = [
    { name: "Message", text: true, wrap: true, value: (group) => group.message || "No feedback" },
    { name: "Status", text: true, value: (group) => group.status, show: pill },
    ...runs.map((run) => ({ name: lettered("Samples", run), value: (group) => group.counts[run.index], show: count })),
    { name: "Problems", value: (group) => group.problems.size, show: count },
  ];
  const draw = ({ find }) => table(columns, failuresOf(listed("samples", { find })), (group) => failureLink(group, find));
  const intro = "Grouped by message, with names and numbers left out. Select one to see its samples.";
  return [pageTitle("Failures", intro), filtered((tell) => searchBox(FIND_SAMPLES, tell("find")), draw)];
}

function settingsPage() {
  const all = runs.map((run) => run.settings);
  const differs = (key) => all.some((one) => one[key] !== all[0][key]);
  const keys = [...new Set(all.flatMap(Object.keys))].sort((a, b) => differs(b) - differs(a));
  const columns = [
    { name: "Setting", text: true, value: (key) => key, show: (key) => (differs(key) ? el("b", {}, key) : key) },
    ...runs.map((run) => ({ name: lettered("Value", run), text: true, wrap: true, value: (key) => run.settings[key] })),
  ];
  const draw = (state) => table(columns, keys.filter(search(state.find)));
  return [el("h1", {}, comparing ? "Settings, differences first" : "Settings"), filtered((tell) => searchBox("Find a setting", tell("find")), draw)];
}
