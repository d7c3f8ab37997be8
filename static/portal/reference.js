const reference = document.getElementById("reference");

document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);
SwaggerUIBundle({
  domNode: reference,
  url: reference.dataset.description,
  defaultModelsExpandDepth: -1,
  // By default the description's address is sent to a public validator.
  validatorUrl: null,
});
