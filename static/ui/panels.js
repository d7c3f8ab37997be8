// Panels are updated by morphing, which leaves unchanged elements alone, and with them focus, selection and scroll.
Object.assign(htmx.config, {
  historyCacheSize: 0, // htmx would keep copies of a tenant's pages in the browser after sign-out.
  refreshOnHistoryMiss: true,
  includeIndicatorStyles: false,
  defaultSettleDelay: 0,
  timeout: 30000, // A request that hangs would hold back every later update.
});

Object.assign(Idiomorph.defaults.callbacks, {
  // The server knows neither what is being typed nor what has been unfolded.
  beforeNodeMorphed: (node, fresh) => {
    const isInUse = node.matches?.("[data-keep], :popover-open:not([data-live-popover]), :is(select, textarea, input:not([type=checkbox])):focus");
    return !(isInUse && node.id === fresh.id);
  },
  beforeAttributeUpdated: (name) => name !== "open",
});

{
  // Only the answer to a panel's newest request is shown, and its timer waits while the user's request is out.
  // hx-sync could abort the older one instead, but logs every abort as an error.
  const newest = new Map();
  document.addEventListener("htmx:beforeRequest", (event) => {
    const { elt, target, xhr } = event.detail;
    const busy = newest.has(target.id) && newest.get(target.id).readyState !== XMLHttpRequest.DONE;
    if (busy && elt === target) event.preventDefault();
    else newest.set(target.id, xhr);
  });
  document.addEventListener("htmx:beforeSwap", ({ detail }) => {
    if (detail.xhr !== newest.get(detail.target.id)) detail.shouldSwap = false;
  });
}

{
  // A page that has stopped updating must say so, or a finished run would seem to go on for ever.
  const failing = new Set();
  const report = (failed) => (event) => {
    failing[failed ? "add" : "delete"](event.detail.target.id);
    document.getElementById("tp-stale").hidden = failing.size === 0;
  };
  for (const name of ["sendError", "responseError", "timeout"]) document.addEventListener(`htmx:${name}`, report(true));
  document.addEventListener("htmx:afterSwap", report(false));
}

// Unfold hides the page until Alpine starts, and a hidden element cannot be scrolled to.
window.addEventListener("load", () => document.querySelector(":target")?.scrollIntoView());
