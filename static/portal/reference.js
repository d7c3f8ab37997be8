const reference = document.getElementById("reference");

// Of 150 operations or more, Swagger UI draws only those in view, so a browser's Find would miss the rest.
// Each tag therefore gets a list of its own.
const listByTag = (Operations, { React }) => (props) =>
  props.specSelectors.taggedOperations().keySeq().toArray().map((tag) => {
    const taggedOperations = () => props.specSelectors.taggedOperations().filter((_, name) => name === tag);
    return React.createElement(Operations, { ...props, key: tag, specSelectors: { ...props.specSelectors, taggedOperations } });
  });

const system = matchMedia("(prefers-color-scheme: dark)");
const applyTheme = () => document.documentElement.classList.toggle("dark-mode", system.matches);
system.addEventListener("change", applyTheme);
applyTheme();
SwaggerUIBundle({
  domNode: reference,
  url: reference.dataset.description,
  plugins: [{ wrapComponents: { operations: listByTag } }],
  defaultModelsExpandDepth: -1,
  // By default the description's address is sent to a public validator.
  validatorUrl: null,
});
