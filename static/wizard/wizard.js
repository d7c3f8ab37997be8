// Conveniences only: the wizard works without them.
import { isPremature, takesPart } from "../connections/parts.js";

const form = document.querySelector("form.tp-wizard");
const all = (selector, within = form) => [...within.querySelectorAll(selector)];
const showField = (name, shown) => all(`[data-field="${name}"]`).forEach((field) => (field.hidden = !shown));

function refresh() {
  const { scheme, schedule, search, schema, connection, changes } = form.elements;
  if (scheme) {
    const kinds = JSON.parse(form.dataset.kinds);
    const labels = kinds[scheme.value];
    form.elements.url.placeholder = JSON.parse(form.dataset.examples)[scheme.value];
    for (const name of new Set(Object.values(kinds).flatMap(Object.keys))) {
      // A pasted URL can be of any kind, so what was filled in or could go with it stays in sight.
      const { value, type, dataset } = form.elements[name];
      const url = form.elements.url.value;
      const goesWithUrl = value !== "" || (dataset.schemes ? takesPart(url, dataset) : type === "password");
      showField(name, (name in labels || (url !== "" && goesWithUrl)) && !isPremature(form.elements[name]));
      if (name in labels) form.querySelector(`[data-field="${name}"] label`).textContent = labels[name];
    }
  }
  if (schedule) showField("rule", schedule.value === "other");
  if (changes) ["publication", "slot"].forEach((name) => showField(name, changes.value === "log"));
  if (schema) {
    schema.disabled = JSON.parse(form.dataset.schemas)[connection.value] === null;
    showField("schema", !schema.disabled);
  }
  if (search) {
    const text = search.value.trim().toLowerCase();
    for (const box of all("[name=chosen]")) {
      box.parentElement.hidden = !box.checked && !box.value.toLowerCase().includes(text);
    }
    form.querySelector("[data-ticked]").textContent = `${all("[name=chosen]:checked").length} ticked`;
  }
  for (const key of all("[data-key]")) {
    const names = all(":checked", key).map((box) => box.value);
    key.querySelector("[data-names]").textContent = names.join(", ") || "None";
  }
}

// Unfold would add a listener that fails on any file field but its own.
all("input[type=file]", document).forEach((input) => (input.hasChangeListener = true));

form.addEventListener("input", refresh);
form.elements.schema?.addEventListener("input", ({ target }) => (target.dataset.edited = ""));
form.addEventListener("change", ({ target }) => {
  const { schema, connection } = form.elements;
  if (target !== connection || !schema || "edited" in schema.dataset) return;
  schema.value = JSON.parse(form.dataset.schemas)[connection.value] ?? "";
});
form.elements.changes?.addEventListener("change", ({ target }) => {
  // Comparing every five seconds would strain the source, and a log that is not read piles up there.
  const { schedule } = form.elements;
  if (target.value === "log" && schedule.value === "") schedule.value = "5s";
  if (target.value !== "log" && schedule.value === "5s") schedule.value = "";
});
form.querySelector("[data-tick-all]")?.addEventListener("click", () => {
  all("label:not([hidden]) > [name=chosen]").forEach((box) => (box.checked = true));
  refresh();
});
document.addEventListener("submit", (event) => event.target.setAttribute("aria-busy", "true"));
addEventListener("pageshow", () => all("form[aria-busy]", document).forEach((one) => one.removeAttribute("aria-busy")));
refresh();

// Each stage is a new page, so keyboards and screen readers would otherwise start again in the menu.
if (document.activeElement === document.body) {
  const start = form.querySelector("[role=alert]") ?? form.querySelector("h2");
  start.tabIndex = -1;
  start.focus();
}
