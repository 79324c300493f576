const STATUSES = Object.keys(data.signs), FAILED = ["crash", "timeout", "fail"], ROWS_AT_FIRST = 100;
const ROW_ORDER = [...STATUSES.filter((status) => status !== "pass"), "pass", undefined];
const grid = one(".grid"), dialog = one("dialog"), opens = new WeakMap();
const chosen = (name) => one(`#${name}`).value;
let rowsShown = ROWS_AT_FIRST;

function sum(tables) {
  const total = {};
  for (const table of tables) for (const status in table) total[status] = (total[status] ?? 0) + table[status];
  return total;
}
const squaresOf = (row, dtype) => (dtype ? Object.hasOwn(row.squares, dtype) ? [row.squares[dtype]] : [] : Object.values(row.squares));

// A declined case names no check. It stands for all of them where nothing else was judged.
function countsOf(row, dtype, check) {
  const squares = squaresOf(row, dtype), judged = squares.some(([, checks]) => Object.keys(checks).length);
  return sum(squares.map(([counts, checks]) => (check && judged ? checks[check] ?? {} : counts)));
}
const present = (counts) => STATUSES.filter((status) => counts[status]);
const counted = (counts) => present(counts).map((status) => `${numbers.format(counts[status])} ${status}`).join(", ");
const badge = (status, text) => html("span", { class: `badge ${status}` }, `${data.signs[status]} ${text}`);
const badges = (counts) => present(counts).map((status) => badge(status, `${numbers.format(counts[status])} ${status}`));

function opener(attributes, text, place) {
  const button = html("button", { type: "button", tabindex: -1, ...attributes }, text);
  opens.set(button, place);
  return button;
}

function cell(row, dtype, check) {
  const counts = countsOf(row, dtype, check), [status] = present(counts);
  if (!status) return html("td");
  const failed = FAILED.reduce((total, kind) => total + (counts[kind] ?? 0), 0);
  const partly = status === "pass" && present(counts).length > 1;
  const title = `${[row.name, dtype, check].filter(Boolean).join(", ")}: ${counted(counts)}`;
  const text = data.signs[status] + (failed ? ` ${failed}` : partly ? "*" : "");
  return html("td", {}, opener({ class: status, title, "aria-label": title }, text, [row, dtype, check]));
}

function drawMatrix() {
  const [dtype, check, status] = ["dtype", "check", "status"].map(chosen), matches = matcher(chosen("operator"));
  const columns = chosen("columns") === "dtype"
    ? (dtype ? [dtype] : data.dtypes).map((name) => [name, name, check])
    : (check ? [check] : data.checks).map((name) => [name, dtype, name]);
  const rows = data.rows.filter((row) => matches(row.name))
    .map((row) => ({ row, counts: sum(columns.map(([, dtype, check]) => countsOf(row, dtype, check))) }))
    .filter(({ counts }) => (status ? counts[status] : present(counts).length || !(dtype || check)))
    .map(({ row, counts }) => ({ row, rank: ROW_ORDER.indexOf(present(counts)[0]) }))
    .sort((a, b) => a.rank - b.rank);
  one("thead", grid).replaceChildren(html("tr", {}, html("th", { scope: "col" }, "operator"), columns.map(([name]) => html("th", { scope: "col" }, name))));
  one("tbody", grid).replaceChildren(...rows.slice(0, rowsShown).map(({ row }) => html("tr", {},
    html("th", { scope: "row" }, opener({}, row.name + (row.finished ? "" : " (unfinished)"), [row, dtype, check])),
    columns.map(([, dtype, check]) => cell(row, dtype, check)))));
  one("tbody button", grid)?.setAttribute("tabindex", 0);
  Object.assign(one(".more", grid), { hidden: rows.length <= rowsShown, textContent: `Show all ${rows.length}` });
  one("#row-count").textContent = rows.length
    ? `${Math.min(rows.length, rowsShown)} of ${some(rows.length, "operator")}, the worst first. Choose a cell for its findings and reasons.`
    : "No operator matches.";
}

function linkTo(finding) {
  const { severity } = finding.dataset;
  const link = html("a", { href: `#${encodeURIComponent(finding.id)}` }, one(".trigger", finding).textContent);
  link.addEventListener("click", () => { dialog.close(); reveal(finding); });
  return html("li", {}, html("span", { class: `badge ${severity}` }, severity), link, " ", html("span", { class: "quiet" }, one(".where", finding).textContent));
}

// A finding has the dtype and check of its smallest case. Its other cases may be in any dtype, and in other layouts.
function findingsOf(row, dtype, check) {
  const kind = (name) => (name === "layout" ? "forward" : name);
  const failing = (check ? [check] : data.checks).filter((name) => FAILED.some((status) => countsOf(row, dtype, name)[status]));
  const every = row.findings.map((index) => findings[index]);
  const likely = every.filter((finding) => !(dtype || check) || failing.map(kind).includes(kind(finding.dataset.check)));
  const fit = ({ dataset }) => 2 * (dataset.dtype === dtype) + failing.includes(dataset.check);
  return (likely.length ? likely : every).sort((a, b) => fit(b) - fit(a));
}

function explain(row, dtype, check) {
  const squares = squaresOf(row, dtype), counts = countsOf(row, dtype, check), reasons = new Map();
  for (const [status, reason, cases] of squares.flatMap((square) => square[2])) {
    const key = `${status} ${reason}`;
    reasons.set(key, [status, data.reasons[reason], cases + (reasons.get(key)?.[2] ?? 0)]);
  }
  const found = FAILED.some((status) => counts[status]) || !(dtype || check) ? findingsOf(row, dtype, check) : [];
  const byCheck = data.checks.map((name) => [name, sum(squares.map((square) => square[1][name] ?? {}))]).filter(([, counts]) => present(counts).length);
  const part = (title, tag, items) => (items.length ? [html("h3", {}, title), html(tag, {}, items)] : []);
  one("#cell-title").textContent = [row.name, dtype, check].filter(Boolean).join(" · ");
  one("#cell").replaceChildren(
    html("p", { class: "legend" }, present(counts).length ? badges(counts) : "No cases."),
    ...(row.finished ? [] : [html("p", { class: "notice" }, "This operator is not finished, so its failures are not findings yet.")]),
    ...part("Findings", "ul", found.map(linkTo)),
    ...part("Reasons", "ul", [...reasons.values()].sort((a, b) => b[2] - a[2])
      .map(([status, reason, cases]) => html("li", {}, badge(status, `${numbers.format(cases)} ${status}`), reason))),
    ...part("By check", "dl", byCheck.flatMap(([name, counts]) => [html("dt", {}, name), html("dd", {}, badges(counts))])));
  dialog.showModal();
}

function move(event) {
  const here = event.target.closest("tbody :is(th, td)");
  if (!here) return;
  const across = [...here.parentElement.cells], down = all("tbody tr", grid).map((row) => row.cells[here.cellIndex]);
  const after = (cells) => cells.slice(cells.indexOf(here) + 1), backwards = (cells) => [...cells].reverse();
  const path = {
    ArrowRight: after(across), ArrowLeft: after(backwards(across)), Home: across, End: backwards(across),
    ArrowDown: after(down), ArrowUp: after(backwards(down)),
  }[event.key];
  if (!path || event.altKey || event.metaKey) return;
  event.preventDefault();
  path.find((cell) => cell.firstChild)?.firstChild.focus();
}

const verbs = { pass: "pass", fail: "fail", crash: "crash", timeout: "time out", error: "end in an error" };
const seen = present(sum(data.rows.map((row) => countsOf(row, "", ""))));
one("#dtype").append(...data.dtypes.map((name) => new Option(name, name)));
one("#check").append(...data.checks.map((name) => new Option(name, name)));
one("#status").append(...seen.map((status) => new Option(verbs[status] ?? `are ${status}`, status)));
one("#matrix .filters").hidden = false;
one("#matrix .filters").addEventListener("input", () => { rowsShown = ROWS_AT_FIRST; drawMatrix(); grid.scrollTop = 0; });
one(".more", grid).addEventListener("click", () => {
  rowsShown = Infinity;
  drawMatrix();
  all("tbody th button", grid)[ROWS_AT_FIRST].focus();
});
grid.addEventListener("click", ({ target }) => opens.has(target) && explain(...opens.get(target)));
grid.addEventListener("keydown", move);
grid.addEventListener("focusin", ({ target }) => {
  if (!opens.has(target)) return;
  one('tbody [tabindex="0"]', grid).tabIndex = -1;
  target.tabIndex = 0;
});
one("button", dialog).addEventListener("click", () => dialog.close());
dialog.addEventListener("click", ({ clientX: x, clientY: y, target }) => {
  const { left, right, top, bottom } = dialog.getBoundingClientRect();
  if (target === dialog && (x < left || x > right || y < top || y > bottom)) dialog.close();
});
drawMatrix();
