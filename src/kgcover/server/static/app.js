import { initAskPage } from "./asking.js";
import { callApi, createElement, getElement } from "./common.js";
import { initReviewPage } from "./reviewing.js";

const POLL_INTERVAL_MILLISECONDS = 5000;

/** Show the served release's name, and its monitoring status in the banner. */
async function updateStatusBanner(readiness) {
  getElement("release").textContent = `release ${readiness.release}`;
  const status = await callApi("status").catch(error => ({ verdict: { headline: error.message } }));
  const staleMessage = readiness.stale ? "The live release cannot be loaded, so an earlier one is being served. " : "";
  const banner = getElement("standing");
  banner.replaceChildren(staleMessage, status.verdict?.headline ?? "");
  banner.className = staleMessage || !["kept", "untested"].includes(status.verdict?.standing) ? "warning" : "";
  banner.hidden = !banner.textContent;
}

async function startApp() {
  const [readiness, predicates] = await Promise.all([callApi("ready"), callApi("predicates")]);
  getElement("sign-in").hidden = true;
  const formatTitle = ({ predicate, name }) => (name ? `${name} (${predicate})` : predicate);
  predicates.sort((a, b) => formatTitle(a).localeCompare(formatTitle(b)));
  for (const id of ["predicate", "of-predicate"]) {
    getElement(id).append(...predicates.map(item => createElement("option", { value: item.predicate }, formatTitle(item))));
  }
  const pageHandlers = { ask: initAskPage(), review: initReviewPage(readiness.can_review) };
  function handleRoute() {
    const [routeName, queryString] = location.hash.slice(1).split("?");
    const activePage = routeName === "review" ? routeName : "ask";
    for (const page in pageHandlers) {
      getElement(`${page}-page`).hidden = page !== activePage;
      document.querySelector(`nav a[href="#${page}"]`).ariaCurrent = page === activePage ? "page" : null;
    }
    pageHandlers[activePage](new URLSearchParams(queryString));
  }
  addEventListener("hashchange", handleRoute);
  handleRoute();
  updateStatusBanner(readiness);
  let lastReadinessJson = JSON.stringify(readiness);
  setInterval(async () => {
    const currentReadiness = await callApi("ready").catch(() => null);
    if (!currentReadiness || JSON.stringify(currentReadiness) === lastReadinessJson) return;
    lastReadinessJson = JSON.stringify(currentReadiness);
    updateStatusBanner(currentReadiness);
  }, POLL_INTERVAL_MILLISECONDS);
}

getElement("sign-in").addEventListener("submit", async event => {
  event.preventDefault();
  try {
    const headers = { Authorization: `Bearer ${getElement("token").value.trim()}` };
    await callApi("session", {}, { method: "POST", headers });
    getElement("token").value = "";
    await startApp();
  } catch {
    getElement("sign-in-error").textContent = "Invalid token.";
  }
});

startApp().catch(error => {
  const element = getElement(error.status === 401 ? "sign-in" : "standing");
  element.hidden = false;
  if (error.status === 401) getElement("token").focus();
  else element.textContent = error.message;
});
