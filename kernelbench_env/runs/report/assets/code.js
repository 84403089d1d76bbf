// Highlighting and diffs, done when a sample is opened: doing them all beforehand would multiply the page's size.

const words = (text) => new Set(text.split(" "));
const PYTHON = {
  keywords: words(
    "and as assert break class continue def del elif else except False finally for from global if import in is " +
      "lambda None not or pass raise return self True try while with yield",
  ),
  pattern: /(?<comment>#.*)|(?<quotes>"""|''')(?<embedded>[^]*?)(?<closing>\k<quotes>|$)|(?<string>"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)|(?<literal>\d[\w.]*)|(?<keyword>(?<=^|\n) *@[\w.]+)|(?<name>[A-Za-z_]\w*)/g,
};
const CPP = {
  keywords: words(
    "__device__ __forceinline__ __global__ __host__ __restrict__ __shared__ auto bool break case char const constexpr " +
      "continue do double else extern false float float4 for half if inline int int64_t long namespace nullptr " +
      "reinterpret_cast return size_t sizeof static static_cast struct switch template true typename unsigned using void while",
  ),
  pattern: /(?<comment>\/\/.*|\/\*[^]*?(?:\*\/|$))|(?<string>"(?:\\.|[^"\\\n])*"?)|(?<literal>\d[\w.]*)|(?<keyword>#\w+)|(?<name>[A-Za-z_]\w*)/g,
};

function* tokens(source, language) {
  let end = 0;
  for (const match of source.matchAll(language.pattern)) {
    yield ["", source.slice(end, match.index)];
    end = match.index + match[0].length;
    const { quotes, embedded, closing, name } = match.groups;
    if (quotes && /[;{]/.test(embedded)) {
      // A kernel's C++ lives in a Python string.
      yield ["string", quotes];
      yield* tokens(embedded, CPP);
      yield ["string", closing];
    } else if (quotes) yield ["string", match[0]];
    else if (name) yield [language.keywords.has(name) ? "keyword" : source[end] === "(" ? "call" : "", name];
    else yield [Object.keys(match.groups).find((kind) => match.groups[kind]), match[0]];
  }
  yield ["", source.slice(end)];
}

function highlightedLines(source) {
  const lines = [[]];
  for (const [kind, text] of tokens(source, PYTHON)) {
    text.split("\n").forEach((part, index) => {
      if (index) lines.push([]);
      if (part) lines.at(-1).push(kind ? el("span", { class: kind }, part) : part);
    });
  }
  return lines;
}

// A selection passes over an empty element, so a blank line holds a break.
const codeLine = (gutter, content, kind) => el("div", { class: kind, "data-gutter": gutter }, content.length ? content : el("br"));
const codeBlock = (source) =>
  el("pre", { class: "code" }, highlightedLines(source).map((line, index) => codeLine(`${index + 1}  `, line)));

// The steps from one list of lines to the other, along a longest common subsequence.
function edits(before, after) {
  const common = Array.from({ length: before.length + 1 }, () => new Uint16Array(after.length + 1));
  for (let i = before.length - 1; i >= 0; i--)
    for (let j = after.length - 1; j >= 0; j--)
      common[i][j] = before[i] === after[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
  const steps = [];
  for (let i = 0, j = 0; i < before.length || j < after.length; ) {
    if (before[i] === after[j]) steps.push({ old: i++, index: j++ });
    else if (j === after.length || (i < before.length && common[i + 1][j] >= common[i][j + 1]))
      steps.push({ kind: "removed", old: i++ });
    else steps.push({ kind: "added", index: j++ });
  }
  return steps;
}

const CONTEXT_LINES = 3;
const MOST_LINE_PAIRS = 25e6; // of two bytes each

function diffBlock(before, after) {
  if (before === after) return empty("The code is unchanged.");
  const versions = [before, after].map((code) => code.split("\n"));
  if (versions[0].length * versions[1].length > MOST_LINE_PAIRS) return empty("The code is too long to compare here.");
  const steps = edits(...versions);
  const [oldLines, newLines] = [before, after].map(highlightedLines);
  const near = steps.map((_, at) => steps.slice(Math.max(0, at - CONTEXT_LINES), at + CONTEXT_LINES + 1).some((step) => step.kind));
  const lines = steps.map(({ kind, old, index }, at) => {
    if (!near[at]) return near[at - 1] !== false && codeLine("", "⋯", "skipped");
    if (kind === "removed") return codeLine("−", oldLines[old], kind);
    return codeLine(`${index + 1} ${kind ? "+" : " "}`, newLines[index], kind);
  });
  return el("pre", { class: "code diff" }, lines);
}
