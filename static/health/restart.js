// The page asks for each batch of a group's restarts, so leaving it would leave the rest undone.
addEventListener("beforeunload", (event) => {
  if (document.querySelector("#restart-report [name=confirmation]")) event.preventDefault();
});
