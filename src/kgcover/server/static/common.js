export const getElement = id => document.getElementById(id);
export const formatPercent = fraction => `${Number((100 * fraction).toPrecision(fraction < 0.995 ? 2 : 3))}%`;

/** Create an element. String children become text nodes, so user data is never parsed as markup. */
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(child => child !== null && child !== undefined && child !== false));
  return element;
}

/** Render `name` followed by `label`, or `label` alone if there is no name. */
export function renderLabel(label, name) {
  return createElement(
    "span", {},
    createElement("bdi", {}, name ?? label),
    name && createElement("bdi", { className: "id" }, label),
  );
}

export function renderExplanation(lines = []) {
  return createElement("ul", { className: "explanation" }, ...lines.map(line => createElement("li", {}, line)));
}

/** Convert `parameters` to URLSearchParams, omitting falsy values. */
export function toSearchParams(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
}

/** Return the JSON body of api/`path`. An HTTP error is thrown as an Error with a `status`. */
export async function callApi(path, parameters = {}, fetchOptions = {}) {
  const response = await fetch(`api/${path}?${toSearchParams(parameters)}`, fetchOptions).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok) return body;
  throw Object.assign(new Error(body?.error ?? response.statusText), { status: response.status });
}

/**
 * Add entity autocompletion to `input`, and return accessors for its value.
 * The value is the selected entity's label, or the input's text if none is selected.
 */
export function attachEntityAutocomplete(input) {
  const listbox = createElement("ul", { id: `${input.id}-choices`, role: "listbox", hidden: true });
  let suggestions = [], activeIndex = -1, selectedMatch = null;
  Object.assign(input, { role: "combobox", autocomplete: "off", spellcheck: false, ariaExpanded: "false" });
  input.setAttribute("aria-controls", listbox.id);
  input.after(listbox);

  function showSuggestions(matches, newActiveIndex = -1) {
    [suggestions, activeIndex] = [matches, newActiveIndex];
    listbox.replaceChildren(...matches.map((match, index) => {
      const details = [match.type, match.description].filter(Boolean).join("; ");
      const onmousedown = event => (event.preventDefault(), selectMatch(match));
      const properties = { id: `${listbox.id}-${index}`, role: "option", ariaSelected: index === activeIndex, onmousedown };
      return createElement("li", properties, renderLabel(match.entity, match.name), createElement("small", {}, details));
    }));
    listbox.hidden = !matches.length;
    input.ariaExpanded = !listbox.hidden;
    input.setAttribute("aria-activedescendant", activeIndex < 0 ? "" : `${listbox.id}-${activeIndex}`);
  }
  function selectMatch(match) {
    selectedMatch = match;
    input.value = match.name ?? match.entity;
    showSuggestions([]);
  }
  input.addEventListener("input", async () => {
    const text = input.value;
    selectedMatch = null;
    const matches = text.trim() ? await callApi("entities", { q: text, top: 8 }).catch(() => []) : [];
    if (input.value === text && !selectedMatch && document.activeElement === input) showSuggestions(matches);
  });
  input.addEventListener("keydown", event => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && suggestions.length) {
      const startIndex = activeIndex < 0 && step < 0 ? 0 : activeIndex;
      showSuggestions(suggestions, (startIndex + step + suggestions.length) % suggestions.length);
    } else if (["Enter", "Tab"].includes(event.key) && activeIndex >= 0) selectMatch(suggestions[activeIndex]);
    else if (["Enter", "Escape"].includes(event.key)) return showSuggestions([]);
    else return;
    if (event.key !== "Tab") event.preventDefault();
  });
  input.addEventListener("blur", () => showSuggestions([]));
  return {
    getValue: () => selectedMatch?.entity ?? input.value,
    setValue(label) {
      if (label !== this.getValue()) [selectedMatch, input.value] = [null, label];
    },
  };
}
