// Line charts, histograms and bar lists. A series is {color, dashed, band, points: [{x, y, tip}]}.

const PLOT = { left: 42, right: 372, top: 8, bottom: 170, width: 380, height: 206 };

function roundTicks(low, high, whole = false) {
  if (high <= low) high = low + 1;
  const rough = Math.max((high - low) / 5, whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, i) => Number(((first + i) * step).toFixed(10)));
}

const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const wholePercent = (value) => `${Number((100 * value).toFixed(1))}%`;

function axes(series, { xLabel, xTicks, xFormat = compact, yFormat = compact, mark }) {
  const points = series.flatMap((one) => one.points);
  const ys = [...points.map((point) => point.y), ...series.flatMap((one) => one.band ?? []).flatMap((at) => at.slice(1))];
  const yTicks = roundTicks(Math.min(0, ...ys), Math.max(0, ...ys));
  const xs = points.map((point) => point.x);
  xTicks ??= roundTicks(Math.min(...xs), Math.max(...xs), true).filter((tick, i) => i < 2 || tick <= Math.max(...xs));
  const scale = (low, high, from, to) => (value) => from + ((to - from) * (value - low)) / (high - low);
  const x = scale(xTicks[0], Math.max(xTicks.at(-1), ...xs), PLOT.left, PLOT.right);
  const y = scale(yTicks[0], yTicks.at(-1), PLOT.bottom, PLOT.top);
  const root = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": `Chart over ${xLabel}` },
    yTicks.map((tick) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: PLOT.left - 6, y: y(tick) + 4, "text-anchor": "end" }, yFormat(tick)),
    ]),
    xTicks.map((tick) => svg("text", { x: x(tick), y: PLOT.bottom + 16, "text-anchor": "middle" }, xFormat(tick))),
    svg("text", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.height - 3, "text-anchor": "middle" }, xLabel),
    mark != null && svg("line", { class: "mark", x1: x(mark), x2: x(mark), y1: PLOT.top, y2: PLOT.bottom }),
  );
  return { root, x, y };
}

// A series may have a `band` of [x, low, value, high]. With `noisy`, that is its line, and the points lie faintly around it.
function lineChart(series, options) {
  series = series.map((one) => ({ ...one, points: one.points.filter((point) => point.y != null) }));
  if (!series.some((one) => one.points.length)) return empty(options.lacking ?? "No scored samples.");
  const { root, x, y } = axes(series, options);
  const path = (pairs) => pairs.map((pair) => `${x(pair[0])},${y(pair[1])}`).join(" ");
  const area = (pairs, opacity) => svg("polygon", { points: path(pairs), fill: "currentColor", opacity, "pointer-events": "none" });
  for (const { color, points, dashed, band } of series.filter((one) => one.points.length)) {
    const line = options.noisy ? band.map((at) => [at[0], at[2]]) : points.map((point) => [point.x, point.y]);
    const look = options.noisy && line.length ? { r: 1.7, opacity: 0.35 } : { r: points.length > 20 ? 0.9 : 2.8 };
    const dot = (point) => svg("circle", { class: "point", cx: x(point.x), cy: y(point.y), ...look }, svg("title", {}, point.tip));
    root.append(
      svg(
        "g",
        { style: tint(color) },
        band
          ? area([...band.map((at) => [at[0], at[1]]), ...band.map((at) => [at[0], at[3]]).reverse()], 0.14)
          : area([...line, [points.at(-1).x, 0], [points[0].x, 0]], 0.07),
        svg("polyline", { class: dashed ? "line dashed" : "line", points: path(line) }),
        points.map(dot),
      ),
    );
  }
  return root;
}

function histogram(series, binWidth, options) {
  if (!series.some((one) => one.points.some((point) => point.y))) return empty("No correct samples.");
  const { root, x, y } = axes(series, options);
  const width = (x(binWidth) - x(0) - 1.5) / series.length;
  series.forEach(({ color, points }, index) => {
    for (const point of points) {
      const box = { x: x(point.x) + 0.75 + index * width, y: y(point.y), width, height: y(0) - y(point.y), rx: 1 };
      root.append(svg("rect", { ...box, fill: "currentColor", style: tint(color) }, svg("title", {}, point.tip)));
    }
  });
  return root;
}

// A row is {label, bars: [{value, color, text}]}.
function barList(rows) {
  if (!rows.length) return empty("Nothing recorded.");
  const most = Math.max(...rows.flatMap((row) => row.bars.map((bar) => bar.value))) || 1;
  const cells = rows.map(({ label, bars }) => [
    el("div", { class: "label" }, label),
    el("div", {}, bars.map((bar) => el("i", { style: `${tint(bar.color)}; width: ${(100 * bar.value) / most}%` }))),
    el("div", { class: "figures" }, bars.map((bar) => bar.text).join(" vs ")),
  ]);
  return el("div", { class: "bars" }, cells);
}

function statusMix(statuses) {
  const parts = Object.entries(statuses).sort();
  const title = parts.map(([status, n]) => `${n} ${status}`).join(", ");
  return el("div", { class: "mix", title }, parts.map(([status, n]) => el("i", { style: `${tint(status)}; flex: ${n}` })));
}
