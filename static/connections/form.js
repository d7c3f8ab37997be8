// Shows the parts that the URL's kind of connection takes, and any that is filled in.
import { isPremature, takesPart } from "./parts.js";

const form = document.querySelector("[data-schemes]")?.form;

function update() {
  for (const field of form.querySelectorAll("[data-schemes]")) {
    const isWanted = takesPart(form.elements.url.value, field.dataset) && !isPremature(field);
    field.closest(".form-row").hidden = !isWanted && field.value === "";
  }
}

if (form) {
  form.addEventListener("input", update);
  update();
}
