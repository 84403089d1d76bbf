// One sample: its verdict, feedback and code, among the other turns of its episode.

// It keeps the place of the sample that was opened from the list, while the reader looks at its other turns.
function stepper(sample, list, state) {
  const samples = inOrder(sampleColumns(list), listed(list, state), state);
  const at = samples.indexOf(sample);
  const back = link(list, { ...listState(state), page: at >= PAGE_ROWS ? Math.floor(at / PAGE_ROWS) : null, at: placeOf(sample) });
  const step = (text, to) =>
    el("button", { class: "button", "data-key": text, disabled: at < 0 || !to, onclick: () => (location.hash = sampleLink(to, list)) }, text);
  return el(
    "div",
    { class: "row" },
    el("a", { href: back }, `← ${LISTS.get(list).title(state)}`),
    el("span", { class: "muted end" }, at < 0 ? "Not in that list" : `${count(at + 1)} of ${count(samples.length)}`),
    step("Previous", samples[at - 1]),
    step("Next", samples[at + 1]),
  );
}

function codeCard(sample, { code, file }) {
  const block = codeBlock(code);
  const copy = ({ target }) => {
    // The newer navigator.clipboard is missing where the page comes over plain HTTP, as it often does from a cluster.
    getSelection().selectAllChildren(block);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  };
  const name = `${sample.run.name}_${sample.problem}_sample_${sample.number}`.replace(/\W+/g, "_");
  const href = `data:text/x-python;charset=utf-8,${encodeURIComponent(`${code}\n`)}`;
  const actions = [el("button", { class: "button end", onclick: copy }, "Copy"), el("a", { class: "button", href, download: file ?? `${name}.py` }, "Download")];
  return card(null, null, el("div", { class: "row" }, el("h2", {}, "Code"), actions), block);
}

function turnLinks(turns, current, list, opened) {
  const button = (one) =>
    el("a", { class: "button", href: sampleLink(one, list, one === opened ? null : opened.number), "data-key": `turn-${one.turn}`, "aria-current": one === current && "page" },
      `Turn ${one.turn} `, pill(one.status), one.speedup != null && ` ${times(one.speedup)}`);
  return turns.length > 1 && el("div", { class: "row" }, turns.map(button));
}

function sampleFigures(sample, detail) {
  const figures = [
    ["Reward", decimal, sample.reward],
    ["Speedup", times, sample.speedup, detail?.uncertainty != null && `± ${percent(detail.uncertainty)}`],
    ["Own speedup", times, sample.own_speedup, detail?.own_share != null && `own share ${percent(detail.own_share)}`],
    ["Device speedup", times, detail?.device_speedup, "by any kernels"],
    ["Kernel", milliseconds, detail?.kernel_ms],
    ["Reference", milliseconds, detail?.reference_ms],
    ["Hardware limit", milliseconds, detail?.limit_ms],
    ["Tokens", count, sample.tokens, detail?.cut_off && "cut off"],
  ].filter(([, , value]) => value != null);
  const tiles = figures.map(([label, format, value, remark]) => tile(label, el("b", {}, format(value)), remark && el("small", {}, remark)));
  return el("div", { class: "tiles" }, tiles);
}

function workloadsCard(workloads) {
  const sizes = (one) => Object.entries(one.sizes).map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(", ");
  const columns = [
    { name: "Sizes", text: true, wrap: true, value: sizes },
    { name: "Speedup", value: (one) => one.speedup, show: times },
    { name: "Own speedup", value: (one) => one.own_speedup, show: times },
    { name: "Kernel", value: (one) => one.kernel_ms, show: milliseconds },
    { name: "Reference", value: (one) => one.reference_ms, show: milliseconds },
  ];
  return card("Workloads", "The figures above are their geometric means.", table(columns, workloads));
}

const callCard = ([name, status, result, code], at) =>
  el("details", { class: "card" }, el("summary", {}, `Call ${at + 1}: ${name ?? "unreadable"} `, status && pill(status)), el("pre", {}, result), code && codeBlock(code));

async function sampleBody(sample, detail, previous) {
  const earlier = previous && (await details(previous));
  const bars = (entries, format) =>
    barList(entries.map(([label, value]) => ({ label, bars: [{ value, color: sample.run.color, text: format(value) }] })));
  const costs = [
    detail.hotspots.length > 0 && card("Costliest steps", null, bars(detail.hotspots, percent)),
    detail.left_to_torch.length > 0 && card("Left to torch", "Share of the reference's time", bars(detail.left_to_torch, percent)),
    detail.stages.length > 0 && card("Time to score", null, bars(detail.stages, seconds)),
  ];
  return [
    sample.feedback && card("Feedback", null, el("pre", {}, sample.feedback)),
    detail.workloads.length > 0 && workloadsCard(detail.workloads),
    detail.calls.map(callCard),
    earlier?.code && detail.code && card(`Changes since turn ${previous.turn}`, null, diffBlock(earlier.code, detail.code)),
    detail.code ? codeCard(sample, detail) : card("Completion", "It holds no submission.", el("pre", {}, detail.text)),
    detail.code && detail.text && folded("The rest of the completion", detail.text),
    el("div", { class: "cards" }, costs),
  ];
}

async function samplePage(state) {
  const sample = runs[Number(state.run)]?.samples[Number(state.number) - 1];
  const list = LISTS.has(state.list) ? state.list : "samples";
  if (!sample) return empty("There is no such sample in this report.");
  const turns = sample.run.samples.filter((one) => one.episode === sample.episode).sort((a, b) => a.turn - b.turn);
  const opened = turns.find((one) => one.number === Number(state.from)) ?? sample;
  const detail = await details(sample);
  const origin = `${sample.phase} · step ${sample.step} · turn ${sample.turn}`;
  const title = el("h1", {}, comparing && [dot(sample.run), runName(sample.run), " · "], el("a", { href: link("problem", { id: sample.problem }) }, sample.problem),
    " ", el("span", { class: "muted" }, problemName(sample)), ` #${sample.number}`);
  return [
    stepper(opened, list, state),
    el("div", { class: "row" }, title, pill(sample.status), el("span", { class: "muted end" }, origin, detail && ` · rollout ${detail.rollout}, episode ${detail.episode}`, detail?.file && ` · ${detail.file}`)),
    sample.suspicion && el("div", { class: "card note" }, `Suspicious: ${sample.suspicion}`),
    turnLinks(turns, sample, list, opened),
    sampleFigures(sample, detail),
    detail
      ? await sampleBody(sample, detail, turns[turns.indexOf(sample) - 1])
      : card(null, null, empty("This sample's text is left out to keep the page small. It is in samples.jsonl.")),
  ];
}
