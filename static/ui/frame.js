// Menus are <details> elements, so they open from the keyboard. This closes them and narrows long ones.
document.addEventListener("click", (event) => {
  for (const menu of document.querySelectorAll(".tp-dropdown[open]")) {
    if (!menu.contains(event.target)) menu.open = false;
  }
});

document.addEventListener("keydown", (event) => {
  const menu = event.key === "Escape" && document.querySelector(".tp-dropdown[open]");
  if (menu) {
    menu.open = false;
    menu.querySelector("summary").focus();
  }
});

document.addEventListener("input", ({ target }) => {
  if (!target.matches(".tp-narrow-menu")) return;
  for (const link of target.parentElement.querySelectorAll("a")) {
    link.hidden = !link.textContent.toLowerCase().includes(target.value.trim().toLowerCase());
  }
});

{
  // A double click must not send a form twice. The pause is limited, since the user may give up on a slow answer.
  // Its other buttons stay usable, since a download leaves the page open.
  const PAUSE_MS = 10000;
  let sentAt = new WeakMap();
  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (form.method !== "post" || event.defaultPrevented || "repeatable" in form.dataset) return;
    const sender = event.submitter ?? form;
    if (event.timeStamp - sentAt.get(sender) < PAUSE_MS) event.preventDefault();
    else sentAt.set(sender, event.timeStamp);
  });
  window.addEventListener("pageshow", () => (sentAt = new WeakMap()));
}

// On load, Unfold takes each file input for its own widget, and then fails to write the file's name beside it.
document.addEventListener("DOMContentLoaded", () => {
  for (const input of document.querySelectorAll("input[type=file]")) input.hasChangeListener = true;
});

// The waiting page adds a token to the address, which is of no use once the page has loaded.
if (/[?&]waiting=\w+$/.test(location.search)) {
  history.replaceState(history.state, "", location.href.replace(/[?&]waiting=\w+/, ""));
}

// A phone turns dark at night. Unfold asks for the system's theme only when its own setting changes.
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  const settings = window.Alpine?.$data(document.documentElement);
  if (settings?.adminTheme === "auto") ["", "auto"].forEach((theme) => settings.switchTheme(theme));
});
