// What a keyboard and a screen reader need beyond the markup: a place that is kept, and word of what changed.
const title = Object.assign(document.querySelector("#main h1"), { tabIndex: -1 });
const isShown = (element) => Boolean(element?.isConnected) && element.checkVisibility();

export function announce(text) {
  // A fresh node is read out even if it says the same as the last.
  document.getElementById("tp-announcer").replaceChildren(text);
}

// A live region is silent about what it holds as it appears, so these are read out through one that stays.
window.addEventListener("load", () => {
  const messages = [...document.querySelectorAll("#main > [role=status]")];
  if (messages.length) setTimeout(announce, 200, messages.map((one) => one.textContent).join(" "));
});

// The link leaves the address alone, since a panel's state lives there.
document.querySelector(".tp-skip").addEventListener("click", (event) => {
  event.preventDefault();
  title.focus();
});

{
  let place = null;
  const readStatus = (row) => row?.querySelector(".tp-status")?.textContent.trim();

  document.addEventListener("focusin", ({ target }) => {
    const row = target.closest("tbody[data-id]");
    place = { element: target, row, status: readStatus(row), grid: target.closest("[data-grid]") };
  });
  // A click on the page's background gives the place up.
  document.addEventListener("pointerdown", () => (place = null));

  // The focus never moves to a neighbour, where Enter would act on the wrong row.
  function restoreFocus() {
    const { element, grid } = place;
    const isLost = document.activeElement === document.body || document.activeElement === element;
    if (!isLost || (isShown(element) && !element.disabled)) return;
    const choices = [document.getElementById(element.id), grid?.querySelector("[data-refresh]"), title];
    choices.find((one) => isShown(one) && !one.disabled)?.focus({ preventScroll: true });
  }

  // Of a list's many changes, only those of the row that the user is in are read out.
  function announceStatus() {
    const status = readStatus(place.row);
    if (status === place.status || !place.row.isConnected) return;
    place.status = status;
    if (status) announce(`${(place.row.querySelector(".tp-name") ?? place.row.rows[0].cells[0]).textContent.trim()}: ${status}`);
  }

  new MutationObserver((changes) => {
    for (const { target, oldValue } of changes) {
      if (oldValue === "" && target.role === "status" && !target.hidden) announce(target.textContent);
    }
    if (!place) return;
    announceStatus();
    restoreFocus();
  }).observe(document.body, {
    subtree: true, childList: true, characterData: true, attributeFilter: ["hidden", "disabled"], attributeOldValue: true,
  });
}

// A menu that the keyboard has left would cover what it goes on to.
document.addEventListener("focusin", ({ target }) => {
  for (const menu of document.querySelectorAll(".tp-dropdown[open]")) menu.open = menu.contains(target);
  if (!target.matches(":focus-visible") || target.closest("dialog")) return;
  for (const menu of document.querySelectorAll(":popover-open:not(#tp-toast)")) {
    if (!menu.contains(target) && target.popoverTargetElement !== menu) menu.hidePopover();
  }
});

{
  // On a phone the sidebar is a drawer, which comes before its button in the page.
  const button = document.querySelector(".tp-menu-button");
  const sidebar = document.querySelector(".tp-sidebar");
  const isOpen = () => button.ariaExpanded === "true" && isShown(button);
  const enter = () => isOpen() && (sidebar.querySelector(".tp-links [aria-current]") ?? sidebar.querySelector("summary")).focus();
  button.addEventListener("click", () => requestAnimationFrame(enter));
  const close = () => (Alpine.$data(button).sidebarMobileOpen = false);
  document.addEventListener("focusin", ({ target }) => {
    if (isOpen() && !sidebar.contains(target)) close();
  });
  // This goes first, to see whether the key is meant for a menu within the drawer.
  sidebar.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || !isOpen() || sidebar.querySelector(".tp-dropdown[open]")) return;
    close();
    button.focus();
  });
}

// Up and Down move to the same control in the next row, past the others that Tab would stop at.
document.addEventListener("keydown", (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  const cell = step && event.target.matches("a, button, [type=checkbox]") && event.target.closest(".tp-table :is(td, th)");
  if (!cell || event.altKey || event.ctrlKey || event.metaKey) return;
  const listControls = (one) => [...(one?.querySelectorAll("a[href], button:enabled, [type=checkbox]") ?? [])].filter(isShown);
  const groups = [...cell.closest("table").children];
  const at = groups.indexOf(cell.parentElement.parentElement);
  const nth = listControls(cell).indexOf(event.target);
  const others = step > 0 ? groups.slice(at + 1) : groups.slice(0, at).reverse();
  for (const group of others) {
    const controls = listControls(group.rows?.[0]?.cells[cell.cellIndex]);
    if (!controls.length) continue;
    event.preventDefault();
    return (controls[nth] ?? controls[0]).focus();
  }
});
