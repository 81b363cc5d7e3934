import {
  attachEntityAutocomplete, callApi, createElement, formatPercent, getElement, renderExplanation, renderLabel,
} from "./common.js";

const PAGE_SIZE = 50;
const RETRY_INTERVAL_MILLISECONDS = 3000;
const DECISION_BY_KEY = { a: "accepted", r: "rejected" };
const STEP_BY_KEY = { j: 1, k: -1, ArrowDown: 1, ArrowUp: -1 };
// Maps a list item to its decision that is not yet saved on the server, as a { verdict } object.
const pendingDecisions = new Map();
// Pairs of a list item and its previous decision.
const undoStack = [];
let savePromise = null;

function showSaveStatus(text, className = "") {
  Object.assign(getElement("saved"), { textContent: text, className });
}

function showDecision(item, decision) {
  item.decision = decision;
  for (const button of item.querySelectorAll("button")) button.ariaPressed = button.value === decision;
}

/** Save all pending decisions. Those made while a request is in flight are batched into the next. */
async function savePendingDecisions() {
  let maxBatchSize = Infinity, validationError = null;
  showSaveStatus("Saving…");
  while (pendingDecisions.size) {
    const batch = [...pendingDecisions].slice(0, maxBatchSize);
    const decisions = batch.map(([item, entry]) => ({ ...item.triple, ...entry }));
    const body = JSON.stringify({ verdicts: decisions });
    try {
      await callApi("review", {}, { method: "POST", headers: { "Content-Type": "application/json" }, body });
      for (const [item, entry] of batch) if (pendingDecisions.get(item) === entry) pendingDecisions.delete(item);
    } catch (error) {
      if (error.status === 422) {
        // A decision is invalid, so a retry would fail too. Send them one by one to save the others.
        if (batch.length === 1) {
          pendingDecisions.delete(batch[0][0]);
          showDecision(batch[0][0], "undone");
          validationError = error.message;
        }
        maxBatchSize = 1;
        continue;
      }
      showSaveStatus(`Not saved yet: ${error.message} Keep this page open; saving will be retried.`, "error");
      await new Promise(resolve => setTimeout(resolve, RETRY_INTERVAL_MILLISECONDS));
    }
  }
  if (validationError) showSaveStatus(`A review decision was invalid and has been undone: ${validationError}`, "error");
  else showSaveStatus("Saved. Accepted triples are added to the graph at the next run.", "success");
  savePromise = null;
}

function enqueueDecision(item, decision) {
  showDecision(item, decision);
  pendingDecisions.set(item, { verdict: decision });
  getElement("undo").disabled = !undoStack.length;
  savePromise ??= savePendingDecisions();
}

function recordDecision(item, decision) {
  undoStack.push([item, item.decision]);
  enqueueDecision(item, decision);
  (item.nextElementSibling ?? item).focus();
}

function undoDecision() {
  if (!undoStack.length) return;
  const [item, decision] = undoStack.pop();
  enqueueDecision(item, decision);
  if (!item.isConnected) getElement("queue").prepend(item);
  item.focus();
}

function renderProposal(proposal, canReview) {
  const { head, predicate, tail } = proposal;
  const renderRole = role => renderLabel(proposal[role], proposal[`${role}_name`]);
  const renderButton = (text, value) => createElement(
    "button", { value, ariaPressed: false, onclick: () => recordDecision(item, value) }, text,
  );
  const item = createElement(
    "li", { tabIndex: -1, triple: { head, predicate, tail }, decision: "undone" },
    createElement("b", { title: "Estimated probability that the triple is true" }, formatPercent(proposal.chance)),
    createElement(
      "div", {}, renderRole("head"), createElement("em", {}, renderRole("predicate")), renderRole("tail"),
      renderExplanation(proposal.evidence),
    ),
    canReview && createElement("div", {}, renderButton("Accept", "accepted"), renderButton("Reject", "rejected")),
  );
  return item;
}

/** Set up the Review page, and return its route handler, which loads proposals on the first visit. */
export function initReviewPage(canReview) {
  const entityInput = attachEntityAutocomplete(getElement("of-entity"));
  const queue = getElement("queue"), estimate = getElement("estimate");
  let latestRequestId;

  async function loadProposals() {
    const requestId = (latestRequestId = Symbol());
    Object.assign(estimate, { textContent: "Searching. On a large graph the first search takes a minute.", className: "muted" });
    queue.replaceChildren();
    await savePromise;
    try {
      const parameters = { top: PAGE_SIZE, predicate: getElement("of-predicate").value, entity: entityInput.getValue() };
      const proposals = await callApi("propose", parameters);
      if (requestId !== latestRequestId) return;
      const expectedTrueCount = Math.round(proposals.reduce((sum, proposal) => sum + proposal.chance, 0));
      estimate.textContent = proposals.length
        ? `About ${expectedTrueCount} of these ${proposals.length} proposals are expected to be true. Assumption: ${proposals[0].assumes} Press Propose again for more.`
        : "There are no proposals.";
      queue.replaceChildren(...proposals.map(proposal => renderProposal(proposal, canReview)));
      queue.firstElementChild?.focus({ preventScroll: true });
    } catch (error) {
      Object.assign(estimate, { textContent: error.message, className: "error" });
    }
  }

  if (!canReview) getElement("keys").textContent = "This server cannot store review decisions: that requires a workspace and the full kgcover installation.";
  else getElement("undo").addEventListener("click", undoDecision);
  getElement("review-form").addEventListener("submit", event => (event.preventDefault(), loadProposals()));
  getElement("of-predicate").addEventListener("change", () => (estimate.textContent = "Press Propose to search."));
  addEventListener("beforeunload", event => pendingDecisions.size && event.preventDefault());
  addEventListener("keydown", event => {
    const shouldIgnore = event.target.closest("input, select") || event.ctrlKey || event.metaKey || event.altKey;
    if (shouldIgnore || getElement("review-page").hidden) return;
    const item = event.target.closest("#queue > li");
    if (event.key in STEP_BY_KEY) {
      const nextItem = STEP_BY_KEY[event.key] > 0 ? item?.nextElementSibling : item?.previousElementSibling;
      (item ? nextItem : queue.firstElementChild)?.focus();
      event.preventDefault();
    } else if (canReview && !event.repeat) {
      if (item && event.key in DECISION_BY_KEY) recordDecision(item, DECISION_BY_KEY[event.key]);
      if (event.key === "u") undoDecision();
    }
  });
  return () => latestRequestId ?? loadProposals();
}
