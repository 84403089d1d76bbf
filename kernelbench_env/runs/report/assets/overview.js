// The first screen: headline figures and charts.

const dot = (run) => el("span", { class: "dot", style: tint(run.color) });
const seriesOf = (points) => runs.map((run) => ({ color: run.color, points: points(summary(run), run) }));

function runTitle(run) {
  const facts = ["command", "model", "device", "language", "protocol"].map((key) => run.settings[key]).filter(Boolean);
  const title = el("h1", {}, comparing && dot(run), runName(run));
  return el("div", {}, title, el("div", { class: "muted" }, facts.join(" · ")));
}

function notes() {
  const texts = runs.flatMap((run) => run.notes.map((note) => (comparing ? `${run.letter}: ${note}` : note)));
  texts.push(...(comparison()?.warnings ?? []));
  return texts.length > 0 && el("div", { class: "card note" }, texts.map((text) => el("div", {}, text)));
}

function headline() {
  const figure = (label, key, format, remark) => {
    const all = runs.map((run) => summary(run).figures);
    const value = (run) => {
      const range = summary(run).intervals[key]?.map(format).join(" to ");
      const interval = range && el("span", { title: "95% bootstrap interval over problems" }, range);
      return el("div", { class: "value" }, el("b", { style: comparing && tint(run.color) }, format(all[run.index][key])), interval);
    };
    return tile(label, runs.map(value), el("small", {}, remark(all)));
  };
  const each = (key) => (all) => all.map((one) => count(one[key])).join(" vs ");
  return el(
    "div",
    { class: "tiles" },
    figure("Samples", "samples", count, (all) => `${comparing ? `${each("problems")(all)} problems` : counted(all[0].problems, "problem")}, ${each("unscored")(all)}\u00a0unscored`),
    figure("Mean reward", "mean_reward", decimal, () => "of scored samples"),
    figure("Correct", "correctness", percent, () => "on every call"),
    figure("fast_1", "fast_1", percent, () => "correct and faster"),
    figure("Mean speedup", "geomean_speedup", times, () => "geometric, if correct"),
    runs.some((run) => summary(run).figures.geomean_worst_workload) && figure("Worst workload", "geomean_worst_workload", times, () => "its mean speedup"),
    hasOwn && figure("Mean own speedup", "geomean_own_speedup", times, (all) => `own share ${all.map((one) => percent(one.mean_own_share)).join(" vs ")}`),
    figure("Best speedup", "best_speedup", times, () => "of any one sample"),
  );
}

function timeSeries(key, format) {
  const point = (bin) => ({ x: bin.end, y: bin[key], tip: `${format(bin[key])} up to sample ${count(bin.end)}, step ${bin.step}` });
  return runs.map(({ color, timeline }) => ({ color, points: timeline.points.map(point), band: timeline.trends[key] }));
}

const overTime = (series, options) => lineChart(series, { xLabel: "training samples", noisy: true, ...options });

function speedupOverTime() {
  const own = timeSeries("geomean_own_speedup", (value) => `own ${times(value)}`);
  const series = [...timeSeries("geomean_speedup", times), ...own.map((one) => ({ ...one, dashed: true, color: comparing ? one.color : "run1" }))];
  const hint = hasOwn ? "Dashed: own speedup. A gap is speed owed to torch." : "Geometric mean of correct samples";
  return card("Speedup over time", hint, overTime(series, { yFormat: (value) => `${compact(value)}×`, lacking: "No correct samples." }));
}

// Training and held-out problems differ, so they never share a line.
function trainingCharts() {
  if (phase() === "eval" || !runs.some((run) => run.timeline.points.length)) return null;
  const hint = "Training samples, their trend, and two standard errors";
  return [
    card("Reward over time", hint, overTime(timeSeries("mean_reward", decimal))),
    card("Correctness over time", hint, overTime(timeSeries("correctness", percent), { yFormat: wholePercent })),
    speedupOverTime(),
  ];
}

function heldOutCharts() {
  if (phase() === "train" || !runs.some((run) => new Set(run.evaluations.map((one) => one.step)).size > 1)) return null;
  const chart = (title, key, format, yFormat) => {
    const series = runs.map(({ color, evaluations }) => {
      const passes = evaluations.map((one) => ({ step: one.step, value: one[key], ...one.metrics[key] }));
      return {
        color,
        points: passes.map(({ step, value }) => ({ x: step, y: value, tip: `${format(value)} at step ${step}` })),
        band: passes.filter((one) => one.low != null).map((one) => [one.step, one.low, one.value, one.high]),
      };
    });
    return card(title, "Each evaluation, with its 95% interval", lineChart(series, { xLabel: "trainer step", yFormat }));
  };
  return [
    chart("Held-out reward", "mean_reward", decimal, compact),
    chart("Held-out correctness", "correctness", percent, wholePercent),
    chart("Held-out fast_1", "fast_1", percent, wholePercent),
  ];
}

function fastCurve() {
  const point = ([p, share]) => ({ x: p, y: share, tip: `fast_${p}: ${percent(share)}` });
  const series = seriesOf((one) => one.fast_p.map(point));
  return lineChart(series, { xLabel: "speedup threshold p", xTicks: [0, 1, 2, 3, 4], yFormat: wholePercent, mark: 1 });
}

function speedupHistogram() {
  const bins = summary(runs[0]).speedups;
  const width = bins[1][0] - bins[0][0];
  const [low, high] = [bins[0][0], bins.at(-1)[0] + width];
  const span = (from) =>
    from === low ? `below ${times(2 ** (from + width))}`
    : from + width === high ? `from ${times(2 ** from)}`
    : `${times(2 ** from)} to ${times(2 ** (from + width))}`;
  const series = seriesOf((one) =>
    one.speedups.map(([from, n]) => ({ x: from, y: n / (one.statuses.correct || 1), tip: `${span(from)}: ${count(n)}` })),
  );
  const xFormat = (power) => `${power === low ? "≤" : power === high ? "≥" : ""}${power < 0 ? `1/${2 ** -power}` : 2 ** power}×`;
  return histogram(series, width, { xLabel: "speedup", xTicks: [low, low / 2, 0, high / 2, high], xFormat, yFormat: wholePercent, mark: 0 });
}

// One row for each key of `values(run)`, largest first.
function breakdown(values, bar, label = (key) => key) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(values(run))))];
  const rows = keys.map((key) => ({
    label: label(key),
    bars: runs.map((run) => bar(values(run)[key] ?? 0, sum(Object.values(values(run))) || 1, run, key)),
  }));
  const size = (row) => sum(row.bars.map((one) => one.value));
  return barList(rows.sort((a, b) => size(b) - size(a)));
}

function shareBar(n, total, run) {
  return { value: n / total, color: run.color, text: comparing ? percent(n / total) : `${count(n)} · ${percent(n / total)}` };
}

// Runs of different lengths can be compared only by shares. Unscored samples have none.
function statusBar(n, run, status) {
  const share = shareBar(n, scoredIn(run) || n || 1, run);
  return { ...share, color: comparing ? run.color : status, text: status === "unscored" ? count(n) : share.text };
}

function statusBars() {
  const bar = (n, _, run, status) => statusBar(n, run, status);
  return breakdown((run) => summary(run).statuses, bar, (status) => el("a", { href: link("samples", { status }) }, status));
}

const COMMONEST = 5;

function commonestFailures() {
  const rows = failuresOf(chosenSamples()).slice(0, COMMONEST).map((group) => ({
    label: el("a", { href: failureLink(group) }, pill(group.status), " ", group.message),
    bars: runs.map((run) => statusBar(group.counts[run.index], run, group.status)),
  }));
  return rows.length > 0 && card("Commonest failures", ["Shares of the scored samples. ", el("a", { href: link("failures") }, "See them all")], barList(rows));
}

function furtherCharts() {
  const turn = (one) => ({ x: one.turn, y: one.correctness, tip: `${percent(one.correctness)} correct, reward ${decimal(one.mean_reward)}` });
  return [
    runs.some((run) => summary(run).turns.length > 1) &&
      card("Correctness by turn", "Whether feedback helps", lineChart(seriesOf((one) => one.turns.map(turn)), { xLabel: "turn", yFormat: wholePercent })),
    phase() !== "eval" && runs.some((run) => Object.keys(run.groups).some((fate) => fate !== "kept")) &&
      card("Training groups", "Kept, or why they were dropped", breakdown((run) => run.groups, shareBar)),
  ];
}

const formatOf = (metric) => (metric.endsWith("speedup") ? times : metric === "mean_reward" ? decimal : percent);

// What the `compare` command prints.
function pairedDifferences() {
  if (!comparison()?.problems) return null;
  const { problems, differences, of } = comparison();
  const change = (row) => signed(formatOf(row.figure) === percent ? inPoints : decimal);
  const field = (name, key, show) => ({ name, value: (row) => row[key], show });
  const difference = (value, row) => el(row.p_value <= 0.05 ? "b" : "span", {}, change(row)(value));
  const columns = [
    { name: "Figure", text: true, value: (row) => row.figure },
    field("Problems", "problems", count),
    ...["a", "b"].map((key) => field(key.toUpperCase(), key, (value, row) => formatOf(row.figure)(value))),
    field("B − A", "difference", difference),
    field("95% interval", "low", (low, row) => (low == null ? "–" : [low, row.high].map(change(row)).join(" to "))),
    field("p", "p_value", (p) => (p < 0.001 ? "<0.001" : decimal(p))),
  ];
  const hint = `A by ${of[0]}, and B by ${of[1]}, paired over ${counted(problems, "shared problem")}. Shares differ in points. Bold: p is 0.05 or less.`;
  return card("Differences", hint, table(columns, differences));
}

function latestEvaluation() {
  const evaluated = runs.filter((run) => run.latest && Object.keys(run.latest.metrics).length);
  if (!evaluated.length || phase() === "train") return null;
  const column = (name, estimates) => ({
    name,
    value: (metric) => estimates[metric]?.value,
    show: (value, metric) => {
      const format = formatOf(metric);
      const { low, high } = estimates[metric] ?? {};
      return [format(value), low != null && el("div", { class: "interval" }, `${format(low)} to ${format(high)}`)];
    },
  });
  const levels = [...new Set(evaluated.flatMap((run) => Object.keys(run.latest.by_level)))];
  const perRun = (name, estimates) => evaluated.map((run) => column(lettered(name, run), estimates(run.latest) ?? {}));
  const perLevel = levels.length > 1 ? levels.flatMap((level) => perRun(`Level ${level}`, (latest) => latest.by_level[level])) : [];
  const columns = [...perRun("All", (latest) => latest.metrics), ...perLevel];
  const metrics = [...new Set(evaluated.flatMap((run) => Object.keys(run.latest.metrics)))];
  const hint = `At step ${evaluated.map((run) => run.latest.step).join(" vs ")}, with 95% intervals`;
  return card("Latest evaluation", hint, table([{ name: "Figure", text: true, value: (metric) => metric }, ...columns], metrics));
}

function overviewPage() {
  const stageBar = (value, _, run) => ({ value, color: run.color, text: seconds(value) });
  const charts = [
    trainingCharts(),
    heldOutCharts(),
    card("Statuses", "Shares of the scored samples. Select one to list them.", statusBars()),
    card("fast_p", "Share that is correct with a speedup above p", fastCurve()),
    card("Speedups", "Share of correct samples, on a log scale", speedupHistogram()),
    card("Where the time went", "Mean seconds per sample in each stage of scoring", breakdown((run) => summary(run).stages, stageBar)),
    furtherCharts(),
  ];
  const titles = el("div", { class: "row", style: "column-gap: 48px" }, runs.map(runTitle));
  return [titles, notes(), headline(), pairedDifferences(), el("div", { class: "cards" }, charts), commonestFailures(), latestEvaluation()];
}
