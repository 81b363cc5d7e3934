// Renders the predicate list one page at a time, and a predicate's details when it is first opened.
// User-supplied labels are inserted only as text nodes, never as HTML.
const PAGE_SIZE = 30;
const predicates = JSON.parse(document.getElementById("predicates").textContent);
const [filterInput, predicateList, moreButton] = ["filter", "all", "more"].map(id => document.getElementById(id));
const formatPercent = fraction => fraction === null ? "-" : `${Math.round(100 * fraction)}%`;
const formatNumber = value => value === null ? "-" : value.toLocaleString("en", {maximumFractionDigits: value < 100 ? 1 : 0});

function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), {className});
  node.append(...children);
  return node;
}

// Only the columns whose indices are in `textColumns` may wrap.
function createTable(header, rows, textColumns) {
  const createCell = (value, index) => createElement("td", textColumns.includes(index) ? "text" : "", value);
  const headerRow = createElement("tr", "", ...header.map(name => createElement("th", "", name)));
  const bodyRows = rows.map(row => createElement("tr", "", ...row.map(createCell)));
  return createElement("div", "scroll", createElement("table", "", headerRow, ...bodyRows));
}

function renderGuarantee(view, targetCoverage) {
  const sample = view.outcome_count ? `${formatNumber(view.outcome_count)} new triples` : `${formatNumber(view.test_count)} test triples`;
  const measurement = view.coverage === null ? "no triples to measure coverage on yet" : `coverage ${formatPercent(view.coverage)} on ${sample}`;
  const note = view.warning ? ` Warning: ${view.warning}` : ` Calibrated on ${formatNumber(view.calibration_count)} triples of this predicate.`;
  return createElement("p", "", createElement("b", "", `Queries for the ${view.direction}: `),
    `${measurement}; the target is ${formatPercent(targetCoverage)}. Mean set size ${formatNumber(view.mean_size)}.${note}`);
}

function renderDetails(predicate) {
  const nodes = predicate.directions.map(view => renderGuarantee(view, predicate.target_coverage));
  if (predicate.unanswerable_count) {
    nodes.push(createElement("p", "", `Unanswerable new triples, excluded from coverage: ${formatNumber(predicate.unanswerable_count)}.`));
  }
  if (predicate.sources.length) {
    const rows = predicate.sources.map(([source, file, tripleCount, coverage]) =>
      [file || "-", source, formatPercent(coverage), formatNumber(tripleCount)]);
    nodes.push(createElement("h3", "", "New triples by file, worst first"),
      createTable(["File", "Source", "Coverage", "Triples"], rows, [0]));
  }
  if (predicate.misses.length) {
    const rows = predicate.misses.map(([head, tail, direction, rank, setSize, batch, file]) =>
      [head, tail, direction, formatNumber(rank), formatNumber(setSize), batch, file]);
    nodes.push(createElement("h3", "", "Recently missed triples, worst rank first"),
      createElement("p", "quiet", "Rank is the true answer's position among all candidates; it exceeds the set size. To list all misses: ", createElement("code", "", predicate.command)),
      createTable(["Head", "Tail", "Direction", "Rank", "Set size", "Batch", "File"], rows, [0, 1, 6]));
  } else {
    nodes.push(createElement("p", "quiet", "No new triple of this predicate has been missed."));
  }
  return nodes;
}

function renderPredicate(predicate) {
  const hasWarning = predicate.directions.some(view => view.warning);
  const tag = predicate.alarm ? createElement("span", "tag bad", "alarm") : hasWarning ? createElement("span", "tag", "warning") : "";
  const coverages = predicate.directions.map(view => `${view.direction}s ${formatPercent(view.coverage)}`).join(", ");
  const summary = createElement("summary", "", createElement("b", "", predicate.title), " ", tag, " ", createElement("span", "quiet", coverages));
  const details = createElement("details", "", summary);
  details.addEventListener("toggle", () => details.append(...renderDetails(predicate)), {once: true});
  return details;
}

function renderNextPage() {
  const filterText = filterInput.value.toLowerCase();
  const matches = predicates.filter(predicate => predicate.title.toLowerCase().includes(filterText));
  const start = predicateList.children.length;
  predicateList.append(...matches.slice(start, start + PAGE_SIZE).map(renderPredicate));
  const remainingCount = matches.length - predicateList.children.length;
  Object.assign(moreButton, {hidden: !remainingCount, textContent: `Show more (${formatNumber(remainingCount)} left)`});
  if (!matches.length) predicateList.append(createElement("p", "quiet", "No predicate name matches the filter."));
}

filterInput.addEventListener("input", () => { predicateList.replaceChildren(); renderNextPage(); });
moreButton.addEventListener("click", renderNextPage);
renderNextPage();
