// A sortable table that draws one page of rows at a time. A column is {name, value, show, text}.

const PAGE_ROWS = 100;
const collator = new Intl.Collator("en", { numeric: true });

function sortedBy(rows, column, descending) {
  const compare = column.text ? collator.compare : (a, b) => a - b;
  const keyed = rows.map((row) => [column.value(row), row]);
  // Missing values go last in both directions.
  keyed.sort(([a], [b]) => (a == null || b == null ? (a == null) - (b == null) : descending ? compare(b, a) : compare(a, b)));
  return keyed.map(([, row]) => row);
}

function table(columns, rows, target) {
  if (!rows.length) return empty("Nothing matches.");
  const root = el("div");
  const state = route();
  let column = columns.find((one) => one.name === state.sort);
  let descending = state.order === "down";
  let ordered = column ? sortedBy(rows, column, descending) : rows;
  const lastPage = Math.ceil(rows.length / PAGE_ROWS) - 1;

  function sort(chosen) {
    descending = chosen === column ? !descending : !chosen.text;
    column = chosen;
    ordered = sortedBy(rows, column, descending);
    remember({ sort: column.name, order: descending ? "down" : "up" });
    turnTo(0);
    root.querySelector("[aria-sort] button").focus();
  }

  function turnTo(page) {
    remember({ page: page || null });
    draw(page);
    if (root.getBoundingClientRect().top < 0) scrollTo(0, 0);
  }

  function heading(one) {
    const order = one === column && (descending ? "descending" : "ascending");
    return el("th", { class: !one.text && "number", "aria-sort": order }, el("button", { onclick: () => sort(one) }, one.name));
  }

  function line(row) {
    const href = target?.(row);
    const cells = columns.map((one, index) => {
      const content = (one.show ?? orDash(String))(one.value(row), row);
      return el("td", { class: !one.text && "number" }, href && index === 0 ? el("a", { href }, content) : content);
    });
    const follow = (event) => event.target.closest("a") || (location.hash = href);
    return el("tr", href ? { class: "link", onclick: follow } : {}, cells);
  }

  function draw(page) {
    const start = page * PAGE_ROWS;
    const shown = ordered.slice(start, start + PAGE_ROWS);
    const button = (text, to) =>
      el("button", { class: "button", disabled: to < 0 || to > lastPage || to === page, onclick: () => turnTo(to) }, text);
    const range = `${count(start + 1)}–${count(start + shown.length)} of ${count(rows.length)}`;
    const buttons = [button("First", 0), button("Previous", page - 1), button("Next", page + 1), button("Last", lastPage)];
    const grid = el("table", {}, el("thead", {}, el("tr", {}, columns.map(heading))), el("tbody", {}, shown.map(line)));
    root.replaceChildren(
      el("div", { class: "scroll" }, grid),
      el("div", { class: "row pager" }, lastPage > 0 && buttons, el("span", { class: "muted end" }, range)),
    );
  }

  draw(Math.max(0, Math.min(parseInt(state.page) || 0, lastPage)));
  return root;
}

// Controls above a table that is drawn again whenever one of them changes. `controls` gets the function to tell.
function filtered(controls, makeTable) {
  const holder = el("div", { class: "pager" }, makeTable(route()));
  const change = (name) => (value) => {
    remember({ [name]: value, page: null });
    holder.replaceChildren(makeTable(route()));
  };
  return card(null, null, el("div", { class: "row" }, controls(change)), holder);
}

const searchBox = (placeholder, tell) =>
  el("input", { type: "search", placeholder, "aria-label": placeholder, value: route().find, oninput: (event) => tell(event.target.value) });
const matches = (state, ...texts) =>
  texts.join(" ").replaceAll("_", " ").toLowerCase().includes((state.find ?? "").replaceAll("_", " ").trim().toLowerCase());
