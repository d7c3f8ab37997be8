const reference = document.getElementById("reference");

// Of 150 operations or more, Swagger UI draws only those in view, so a browser's Find would miss the rest.
// Each tag therefore gets a list of its own.
const listByTag = (Operations, { React }) => (props) =>
  props.specSelectors.taggedOperations().keySeq().toArray().map((tag) => {
    const taggedOperations = () => props.specSelectors.taggedOperations().filter((_, name) => name === tag);
    return React.createElement(Operations, { ...props, key: tag, specSelectors: { ...props.specSelectors, taggedOperations } });
  });

// Swagger UI puts its title in no landmark, and no heading between that and the tags' third-level ones.
const addLandmark = (Info, { React }) => (props) =>
  React.createElement("section", { "aria-label": "About the API" }, React.createElement(Info, props));
const addHeading = (Operations, { React }) => (props) =>
  React.createElement(React.Fragment, null, React.createElement("h2", null, "Operations"), React.createElement(Operations, props));

const system = matchMedia("(prefers-color-scheme: dark)");
const applyTheme = () => document.documentElement.classList.toggle("dark-mode", system.matches);
system.addEventListener("change", applyTheme);
applyTheme();
SwaggerUIBundle({
  domNode: reference,
  url: reference.dataset.description,
  plugins: [{ wrapComponents: { InfoContainer: addLandmark, operations: (list, ui) => addHeading(listByTag(list, ui), ui) } }],
  // Its colours are too faint to read.
  syntaxHighlight: false,
  defaultModelsExpandDepth: -1,
  // By default the description's address is sent to a public validator.
  validatorUrl: null,
});
