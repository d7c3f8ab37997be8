// The browser remembers which of the menu's groups are folded. The current page's group always opens.
for (const group of document.querySelectorAll("[data-menu-group]")) {
  const key = `towpath:menu:${group.dataset.menuGroup}`;
  const kept = localStorage.getItem(key);
  if (kept && !group.querySelector("[aria-current]")) group.open = kept === "open";
  // Not `toggle`, which also fires for a group that is open when the page loads.
  group.querySelector("summary").addEventListener("click", () => localStorage.setItem(key, group.open ? "folded" : "open"));
}
