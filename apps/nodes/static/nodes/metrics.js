// Each panel that needs this script names it, so it can be run more than once.
if (!document.getElementById("tp-exception")) {
  // The dialog and the widths live outside the panels, where no update touches them.
  const dialog = Object.assign(document.createElement("dialog"), { id: "tp-exception", ariaLabel: "Exception" });
  document.body.append(dialog);

  const showException = async (url) => {
    const response = await fetch(url).catch(() => null);
    if (response?.ok && !response.redirected) dialog.innerHTML = await response.text();
    else dialog.replaceChildren(Object.assign(document.createElement("div"), {
      className: "tp-empty",
      textContent: "The exception could not be fetched. Reload the page and try again.",
    }));
    dialog.showModal();
  };

  const copy = async (button) => {
    const source = document.getElementById(button.dataset.copyFrom);
    getSelection().selectAllChildren(source);
    // Without HTTPS there is no clipboard, and the text is left selected.
    const isCopied = await navigator.clipboard?.writeText(source.textContent).then(() => true, () => false);
    button.textContent = isCopied ? "Copied" : "Press Ctrl+C";
  };

  document.addEventListener("click", ({ target }) => {
    const opener = target.closest("[data-exception]");
    if (opener) showException(opener.dataset.exception);
    else if (target === dialog) dialog.close();
    else if (target.matches("[data-copy-from]")) copy(target);
  });

  const MIN_WIDTH = 40;
  const KEY_STEPS = { ArrowLeft: -16, ArrowRight: 16 };
  const widths = new Map();
  const sheet = new CSSStyleSheet();
  document.adoptedStyleSheets.push(sheet);

  // Every column is pinned, or the others would give way and the edge would not follow the pointer.
  const startResizing = (grip) => {
    const heading = grip.closest("th");
    const { id } = heading.closest("table");
    const before = [...heading.parentElement.cells].map((cell) => cell.getBoundingClientRect().width);
    return (change) => {
      const after = before.with(heading.cellIndex, Math.max(MIN_WIDTH, before[heading.cellIndex] + change));
      const rules = after.map((width, index) => `#${id} thead th:nth-child(${index + 1}) { width: ${width}px; }`);
      widths.set(id, `#${id} { min-width: 0; } ${rules.join(" ")}`);
      sheet.replaceSync([...widths.values()].join("\n"));
    };
  };

  document.addEventListener("pointerdown", (start) => {
    if (!start.target.matches(".tp-grip")) return;
    start.preventDefault();
    const resize = startResizing(start.target);
    const drag = new AbortController();
    const options = { signal: drag.signal };
    document.addEventListener("pointermove", (move) => resize(move.clientX - start.clientX), options);
    for (const end of ["pointerup", "pointercancel"]) document.addEventListener(end, () => drag.abort(), options);
  });

  document.addEventListener("keydown", (event) => {
    if (!event.target.matches?.(".tp-grip") || !(event.key in KEY_STEPS)) return;
    event.preventDefault();
    startResizing(event.target)(KEY_STEPS[event.key]);
  });

  const showChosen = () => {
    const chosen = new URLSearchParams(location.search).get("node") ?? "";
    document.querySelector(`#hierarchy [data-node="${CSS.escape(chosen)}"]`)?.scrollIntoView({ block: "nearest" });
  };
  if (document.readyState === "complete") showChosen();
  else window.addEventListener("load", showChosen);
}
