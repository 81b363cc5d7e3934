import {
  attachEntityAutocomplete, callApi, createElement, formatPercent, getElement, renderExplanation, renderLabel, toSearchParams,
} from "./common.js";

const INITIAL_ANSWER_COUNT = 25;
const MAX_ANSWER_COUNT = 5000;
const renderRow = (cellTag, ...cells) => createElement("tr", {}, ...cells.map(cell => createElement(cellTag, {}, cell)));
const renderTable = (header, rows) => createElement(
  "table", {}, createElement("thead", {}, renderRow("th", ...header)), createElement("tbody", {}, ...rows),
);
const renderWarning = text => text && createElement("p", { className: "warning" }, `Warning: ${text}`);
const formatFlags = item => ["implied", "accepted", "rejected", "retracted"].filter(flag => item[flag]).join(", ");

/** Return the elements that show an answer set. The caller drops the falsy entries. */
function renderAnswerSet(response, onShowMore) {
  const guarantee = response.guarantee === "own" ? "calibrated for this predicate" : "approximate";
  const rows = response.answers.map((answer, index) => renderRow(
    "td",
    String(index + 1),
    createElement(
      "span", {}, renderLabel(answer.entity, answer.name),
      formatFlags(answer) && createElement("b", { className: "warning" }, ` ${formatFlags(answer)}`),
    ),
    answer.score.toPrecision(2),
    renderExplanation(answer.evidence),
  ));
  const knownAnswers = response.known
    .slice(0, INITIAL_ANSWER_COUNT)
    .flatMap((label, index) => [index > 0 && ", ", renderLabel(label, response.known_names?.[index])]);
  const shownCount = response.answers.length;
  return [
    createElement("h2", {}, `Answer set of size ${response.size.toLocaleString()}`),
    createElement(
      "p", {},
      `Target coverage ${formatPercent(response.target)} (${guarantee}): how often such a set contains a missing true answer.`,
    ),
    renderWarning(response.caution),
    rows.length
      ? renderTable(["#", "Entity", "Score", "Explanation"], rows)
      : createElement("p", {}, "The set is empty: no candidate meets the threshold."),
    shownCount < response.size && createElement(
      "p", {}, `Showing the top ${shownCount.toLocaleString()}; the coverage guarantee applies to the full set. `,
      shownCount < MAX_ANSWER_COUNT && createElement("button", { onclick: onShowMore }, "Show more"),
    ),
    response.known.length > 0 && createElement("p", {}, `Already known (${response.known.length}): `, ...knownAnswers),
  ];
}

/** Return the elements that show a triple check. The caller drops the falsy entries. */
function renderTripleCheck(response) {
  const directionChecks = Object.entries(response.directions);
  const rows = directionChecks.map(([direction, check]) => renderRow(
    "td", direction, check.in_set ? "yes" : "no", `${check.rank ?? "-"}`, `${check.size}`,
    check.p_value?.toPrecision(2) ?? "-", check.guarantee,
  ));
  const className = { implausible: "error", doubtful: "warning" }[response.finding] ?? "success";
  return [
    createElement("h2", { className }, response.finding[0].toUpperCase() + response.finding.slice(1)),
    createElement("p", {}, response.meaning),
    formatFlags(response) && createElement("p", { className: "warning" }, `Marked as: ${formatFlags(response)}.`),
    ...[...new Set(directionChecks.map(([, check]) => check.caution))].map(renderWarning),
    rows.length > 0 && renderTable(["Predicting", "In the set", "Rank", "Set size", "p-value", "Guarantee"], rows),
    renderExplanation(response.evidence),
  ];
}

/** Set up the Ask page, and return its route handler, which takes the URL's query parameters. */
export function initAskPage() {
  const entityInputs = {
    head: attachEntityAutocomplete(getElement("head")),
    tail: attachEntityAutocomplete(getElement("tail")),
  };
  let latestRequestId;

  async function submitQuery(query, top = INITIAL_ANSWER_COUNT) {
    const requestId = (latestRequestId = Symbol());
    let elements;
    try {
      const response = await callApi("ask", { ...query, top, explain: true });
      const resolutionNote = response.asked_as && createElement(
        "p", { className: "warning" }, `Interpreted as: ${[response.head, response.tail].filter(Boolean).join(", ")}`,
      );
      const showMore = () => submitQuery(query, MAX_ANSWER_COUNT);
      elements = [resolutionNote, ...("finding" in response ? renderTripleCheck(response) : renderAnswerSet(response, showMore))];
    } catch (error) {
      elements = [createElement("p", { className: "error" }, error.message)];
    }
    if (requestId === latestRequestId) getElement("reply").replaceChildren(...elements.filter(Boolean));
  }

  getElement("ask-form").addEventListener("submit", event => {
    event.preventDefault();
    const query = {
      head: entityInputs.head.getValue(),
      predicate: getElement("predicate").value,
      tail: entityInputs.tail.getValue(),
    };
    history.pushState(null, "", `#ask?${toSearchParams(query)}`);
    submitQuery(query);
  });
  return parameters => {
    if (!parameters.has("predicate")) return getElement("head").focus();
    for (const role in entityInputs) entityInputs[role].setValue(parameters.get(role) ?? "");
    getElement("predicate").value = parameters.get("predicate");
    submitQuery(Object.fromEntries(parameters));
  };
}
