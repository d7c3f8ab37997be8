// Unfold hides the page until Alpine starts, and the browser skips autofocus on a hidden element.
window.addEventListener("load", () => document.querySelector("[autofocus]")?.focus());
