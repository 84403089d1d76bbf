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
  const gain = orDash((x) => el("span", { style: x !== 0 && tint(x > 0 ? "correct" : "cheated") }, signed(inPoints)(x)));
  const columns = [
    { name: "Problem", text: true, wrap: true, value: (id) => id },
    { name: "Name", text: true, wrap: true, value: (id) => problemOf(id)?.name, show: (name, id) => [name, runs.map(reason(id))] },
    ...perRun("Samples", "samples", count),
    ...perRun("Correct", "correctness", percent),
    ...(comparing ? [{ name: "B − A, points", value: change, show: gain }] : perRun("fast_1", "fast_1", percent)),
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
    const text = (id) => [id, problemOf(id)?.name, ...leftOut.map((one) => one.has(id) && `Left out: ${one.get(id)}`)].filter(Boolean).join(" ");
    return table(columns, ids.filter((id) => found(text(id), id)), (id) => problemOf(id) && link("problem", { id }));
  };
  const key = (status) => el("span", {}, el("span", { class: "dot", style: tint(status) }), status);
  const legend = !comparing && el("div", { class: "row end legend" }, Object.keys(summary(runs[0]).statuses).sort().map(key));
  return [el("h1", {}, "Problems"), filtered((tell) => [searchBox("Find a problem", tell("find")), legend], draw)];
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
  const weight = (group) => sum(runs.map((run) => group.counts[run.index] / (scoredIn(run) || 1)));
  return [...groups.values()].sort((a, b) => weight(b) - weight(a));
}

const failureLink = ({ status, message }, find) => link("samples", { status, message, find });

function failuresPage() {
  const share = (run) => (group) => (group.status === "unscored" || !scoredIn(run) ? null : group.counts[run.index] / scoredIn(run));
  const columns = [
    { name: "Message", text: true, wrap: true, value: (group) => group.message },
    { name: "Status", text: true, value: (group) => group.status, show: pill },
    ...runs.map((run) => ({ name: lettered("Samples", run), value: (group) => group.counts[run.index], show: count })),
    ...runs.map((run) => ({ name: lettered("Share", run), value: share(run), show: percent })),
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
    { name: "Setting", text: true, value: (key) => key, show: (key) => (differs(key) ? el("b", { class: "differs" }, key) : el("span", { class: "plain" }, key)) },
    ...runs.map((run) => ({ name: lettered("Value", run), text: true, wrap: true, value: (key) => run.settings[key] })),
  ];
  const draw = (state) => table(columns, keys.filter((key) => search(state.find)([key, ...all.map((one) => one[key])].join(" "))));
  return [el("h1", {}, comparing ? "Settings, differences first" : "Settings"), filtered((tell) => searchBox("Find a setting", tell("find")), draw)];
}
