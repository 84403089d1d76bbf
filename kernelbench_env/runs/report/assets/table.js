// A sortable table that draws one page of rows at a time. A column is {name, value, show, text, wrap}.

const PAGE_ROWS = 100;
const collator = new Intl.Collator("en", { numeric: true });

// The rows in the order that an address asks for.
function inOrder(columns, rows, state) {
  const column = columns.find((one) => one.name === state.sort);
  if (!column) return rows;
  const rising = column.text ? collator.compare : (a, b) => a - b;
  const compare = state.order === "down" ? (a, b) => rising(b, a) : rising;
  const keyed = rows.map((row) => [column.value(row), row]);
  // Missing values go last in both directions.
  keyed.sort(([a], [b]) => (a == null || b == null ? (a == null) - (b == null) : compare(a, b)));
  return keyed.map(([, row]) => row);
}

function table(columns, rows, target, isCurrent) {
  if (!rows.length) return empty("Nothing matches.");
  const root = el("div");
  let ordered = inOrder(columns, rows, route());
  const lastPage = Math.ceil(rows.length / PAGE_ROWS) - 1;

  function sort(chosen) {
    const descending = chosen.name === route().sort ? route().order !== "down" : !chosen.text;
    remember({ sort: chosen.name, order: descending ? "down" : "up" });
    ordered = inOrder(columns, rows, route());
    turnTo(0);
    root.querySelector("[aria-sort] button").focus();
  }

  function turnTo(page) {
    remember({ page: page || null, at: null });
    keepingFocus(() => draw(page));
    if (root.getBoundingClientRect().top < 0) scrollTo(0, 0);
  }

  function heading(one) {
    const order = one.name === route().sort && (route().order === "down" ? "descending" : "ascending");
    return el("th", { class: !one.text && "number", "aria-sort": order }, el("button", { onclick: () => sort(one) }, one.name));
  }

  function line(row) {
    const href = target?.(row);
    const cells = columns.map((one, index) => {
      const content = (one.show ?? orDash(String))(one.value(row), row);
      const look = { class: one.wrap ? "wrap" : !one.text && "number", "data-label": index > 0 && content !== "–" && one.name };
      return el("td", look, href && index === 0 ? el("a", { href }, content) : content);
    });
    // A click that ends a selection of text is not a wish to leave.
    const follow = (event) => event.target.closest("a") || !getSelection().isCollapsed || (location.hash = href);
    return el("tr", href ? { class: "link", onclick: follow, "aria-current": isCurrent?.(row) } : {}, cells);
  }

  function draw(page) {
    const start = page * PAGE_ROWS;
    const shown = ordered.slice(start, start + PAGE_ROWS);
    const button = (text, to) =>
      el("button", { class: "button", "data-key": text, disabled: to < 0 || to > lastPage || to === page, onclick: () => turnTo(to) }, text);
    const range = `${count(start + 1)}–${count(start + shown.length)} of ${count(rows.length)}`;
    const buttons = [button("First", 0), button("Previous", page - 1), button("Next", page + 1), button("Last", lastPage)];
    const grid = el("table", {}, el("thead", {}, el("tr", {}, columns.map(heading))), el("tbody", {}, shown.map(line)));
    root.replaceChildren(
      el("div", { class: "scroll" }, grid),
      el("div", { class: "row pager" }, lastPage > 0 && buttons, el("span", { class: "muted end" }, range)),
    );
  }

  draw(Math.max(0, Math.min(parseInt(route().page) || 0, lastPage)));
  return root;
}

// Controls above a table that is drawn again whenever one of them changes. `controls` gets the function to tell.
function filtered(controls, makeTable) {
  const holder = el("div", { class: "pager" }, makeTable(route()));
  const change = (name) => (value) => {
    remember({ [name]: value, page: null, at: null });
    holder.replaceChildren(makeTable(route()));
  };
  return card(null, null, el("div", { class: "row" }, controls(change)), holder);
}

const searchBox = (placeholder, tell) =>
  el("input", { type: "search", placeholder, "aria-label": placeholder, value: route().find, oninput: (event) => tell(event.target.value) });

// A test of (text, problem id, sample number), which needs every word, in any order. A word that is an id means that
// problem, so that 1/1 does not find 1/12, and #7 means that sample.
function search(query = "") {
  const tests = query.trim().split(/\s+/).map((term) => {
    if (/^#\d+$/.test(term)) return (text, id, number) => number === Number(term.slice(1));
    if (/^\d+\/\d+$/.test(term) || (term.includes("/") && problemOf(term))) return (text, id) => id === term;
    const pattern = new RegExp(term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/_+/g, "[_\\s]+"), "i");
    return (text) => pattern.test(text);
  });
  return (...row) => tests.every((test) => test(...row));
}
