// The page's data: an index that is read at once, and chunks of text that are read when a sample is opened.

function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const { runs, comparisons } = await unpack("index");
const comparing = runs.length > 1;
const runName = (run) => (comparing ? `${run.letter}: ${run.name}` : run.name);

runs.forEach((run, index) => {
  Object.assign(run, { index, color: `run${index}`, letter: "AB"[index] });
  run.problems = new Map(run.problems.map((problem) => [problem.id, problem]));
  run.samples = run.columns.chunk.map((_, at) => {
    const sample = { run, number: at + 1 };
    for (const name in run.columns) sample[name] = run.columns[name][at];
    if (sample.failure != null) sample.message = run.failures[sample.failure][1] || "No feedback";
    return sample;
  });
});

const phases = ["train", "eval"].filter((phase) => runs.some((run) => run.summaries[phase].figures.samples));
const phase = () => (phases.includes(route().phase) ? route().phase : "all");
const summary = (run) => run.summaries[phase()];
const scoredIn = (run) => summary(run).figures.samples - summary(run).figures.unscored;
const comparison = () => comparisons[phase() === "train" ? "train" : "eval"];
const allSamples = runs.flatMap((run) => run.samples);
// Own speed is not measured under KernelBench's protocol, nor was it by the first release.
const hasOwn = allSamples.some((sample) => sample.own_speedup != null);
const chosenSamples = (chosen = phase()) => allSamples.filter((sample) => chosen === "all" || sample.phase === chosen);
const problemOf = (id) => runs.find((run) => run.problems.has(id))?.problems.get(id);
const details = async (sample) => (sample.chunk == null ? null : (await unpack(`chunk-${sample.chunk}`))[sample.number]);
