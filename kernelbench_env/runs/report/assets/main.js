// Draws the page that the address names.

const TABS = { overview: "Overview", problems: "Problems", samples: "Samples", failures: "Failures", suspicious: "Suspicious", settings: "Settings" };
const PAGES = new Map([
  ["overview", overviewPage],
  ["problems", problemsPage],
  ["problem", problemPage],
  ["samples", samplesPage],
  ["sample", samplePage],
  ["failures", failuresPage],
  ["suspicious", suspiciousPage],
  ["settings", settingsPage],
]);

function replace(id, ...children) {
  const node = document.getElementById(id);
  node.replaceChildren();
  fill(node, {}, children);
}

function drawHeader(view) {
  const suspicious = listed("suspicious", {}).length;
  const tab = ([name, title]) =>
    el("a", { href: link(name), "aria-current": (name === view || name === `${view}s`) && "page" },
      title, name === "suspicious" && suspicious > 0 && ` (${count(suspicious)})`);
  replace("tabs", Object.entries(TABS).map(tab));
  const options = [["", "All samples"], ["train", "Training"], ["eval", "Held out"]];
  const choose = (chosen) => (location.hash = address({ ...route(), phase: chosen, page: null, at: null }));
  replace("phases", phases.length > 1 && choice("Phase", options, route().phase, choose));
}

async function draw() {
  const [state, asked] = [route(), location.hash];
  const view = PAGES.has(state.view) ? state.view : "overview";
  const content = await PAGES.get(view)(state);
  if (asked !== location.hash) return;
  keepingFocus(() => {
    drawHeader(view);
    replace("view", content);
  });
  scrollTo(0, history.state?.scrolled ?? 0);
  if (!history.state) document.querySelector("tr[aria-current]")?.scrollIntoView({ block: "center" });
}

// The browser would restore the place before the page is drawn. Every way to another page starts with a click.
history.scrollRestoration = "manual";
addEventListener("click", () => history.replaceState({ scrolled: scrollY }, ""), { capture: true });
addEventListener("hashchange", draw);
await draw();
