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
