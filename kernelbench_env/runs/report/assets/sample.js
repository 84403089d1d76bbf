// One sample: its verdict, feedback and code, among the other turns of its episode.

function turnLinks(turns, current) {
  const button = (one) =>
    el("a", { class: "button", href: sampleLink(one), "aria-current": one === current && "page" },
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
    detail.feedback && card("Feedback", null, el("pre", {}, detail.feedback)),
    earlier?.code && detail.code && card(`Changes since turn ${previous.turn}`, null, diffBlock(earlier.code, detail.code)),
    detail.code ? card("Code", null, codeBlock(detail.code)) : card("Completion", "It holds no submission.", el("pre", {}, detail.text)),
    detail.code && detail.text && folded("The rest of the completion", detail.text),
    el("div", { class: "cards" }, costs),
  ];
}

async function samplePage({ run, number }) {
  const sample = runs[Number(run)]?.samples[Number(number) - 1];
  if (!sample) return empty("There is no such sample in this report.");
  const turns = sample.run.samples.filter((one) => one.episode === sample.episode).sort((a, b) => a.turn - b.turn);
  const detail = await details(sample);
  const origin = `${sample.run.name} · ${sample.phase} · step ${sample.step} · turn ${sample.turn}`;
  const title = el("h1", {}, el("a", { href: link("problem", { id: sample.problem }) }, sample.problem), ` #${sample.number}`);
  return [
    el("div", { class: "row" }, title, pill(sample.status), el("span", { class: "muted end" }, origin, detail && ` · rollout ${detail.rollout}, episode ${detail.episode}`)),
    sample.suspicion && el("div", { class: "card note" }, `Suspicious: ${sample.suspicion}`),
    turnLinks(turns, sample),
    sampleFigures(sample, detail),
    detail
      ? await sampleBody(sample, detail, turns[turns.indexOf(sample) - 1])
      : card(null, null, empty("This sample's text is left out to keep the page small. It is in samples.jsonl.")),
  ];
}
