// Keeps the tables' checkboxes and the Leave out field in step. Only the field is posted.
const form = document.querySelector("form.tp-wizard");
const field = form.elements.except;
const search = form.querySelector("[data-find]");
const groups = [...form.querySelectorAll("[data-schema]")];
const readLines = () => field.value.split("\n").map((line) => line.trim()).filter(Boolean);
const listBoxes = (group) => [...group.querySelectorAll("[data-table]")];

function compile(wildcard) {
  const escaped = wildcard.replace(/[.+^${}()|[\]\\]/g, "\\$&");
  return new RegExp(`^${escaped.replace(/\*+/g, ".*").replaceAll("?", ".")}$`, "i");
}

function refresh() {
  const own = new Set(groups.flatMap(listBoxes).map((box) => box.value));
  const lines = new Set(readLines());
  const typed = [...lines].filter((line) => !own.has(line)).map(compile);
  const text = search.value.trim().toLowerCase();
  const chosen = new FormData(form).getAll("schemas");
  let ticked = 0;
  for (const group of groups) {
    group.hidden = !chosen.includes(group.dataset.schema);
    for (const box of listBoxes(group)) {
      const { table } = box.dataset;
      // Ticking cannot undo a line that was typed.
      box.disabled = typed.some((line) => line.test(table) || line.test(`${group.dataset.schema}.${table}`));
      box.checked = !box.disabled && !lines.has(box.value);
      box.parentElement.hidden = !table.toLowerCase().includes(text);
      ticked += !group.hidden && box.checked;
    }
  }
  form.querySelector("[data-count]").textContent = `${ticked.toLocaleString("en")} ticked`;
}

function tick(boxes, isTicked) {
  const lines = new Set(readLines());
  for (const box of boxes) lines[isTicked ? "delete" : "add"](box.value);
  field.value = [...lines].join("\n");
  refresh();
}

form.addEventListener("input", ({ target }) => (target.matches("[data-table]") ? tick([target], target.checked) : refresh()));
for (const button of form.querySelectorAll("[data-tick]")) {
  const findShown = () => form.querySelectorAll(":not([hidden]) > label:not([hidden]) > [data-table]:enabled");
  button.addEventListener("click", () => tick(findShown(), button.dataset.tick === "true"));
}
form.querySelector("[data-all-schemas]")?.addEventListener("click", () => {
  for (const box of form.querySelectorAll("[name=schemas]")) box.checked = true;
  refresh();
});
search.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
refresh();
