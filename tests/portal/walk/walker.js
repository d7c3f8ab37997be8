// The walker's side in the browser. A `kind` names elements that look and work alike, so one is enough to try.

// The page rests as a hidden tab does, so nothing changes while it is measured.
Object.defineProperty(document, "hidden", { value: true });

window.walk = (() => {
  const FOCUSABLE = "a[href], button, input, select, textarea, summary, [tabindex]";
  const CLICKABLE = "[x-on\\:click], [data-node], [data-go], [data-details], [data-menu], [data-copy]";
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const isShown = (one) => one.checkVisibility({ visibilityProperty: true });
  const nameOne = (one) => [one.localName, one.type, ...one.classList].filter(Boolean).join(".");
  const nameKind = (one) => `${nameOne(one.parentElement)} > ${nameOne(one)}`;
  const nameControl = (one) => `${nameOne(one)} ${one.classList.length ? "" : one.closest("[class]")?.classList[0]}`;
  const describe = (one) => one.outerHTML.replace(/ class="[^"]{40,}"/g, "").slice(0, 120);
  let unfolded = [], shownOnPhone, opener;

  // Kinds are remembered from page to page.
  const isNew = (kind) => !sessionStorage.getItem(`walk ${kind}`) && !sessionStorage.setItem(`walk ${kind}`, "tried");

  function mark(elements) {
    for (const one of all("[data-walk-new]")) delete one.dataset.walkNew;
    for (const one of elements) one.dataset.walkNew = "";
    return elements.length > 0;
  }

  // All that decides a text's contrast. Towpath's own text colours come from tokens, so they map from theme to theme.
  function nameColours(element) {
    const { color, fontSize } = getComputedStyle(element);
    const parts = [[...element.classList].filter((name) => !name.startsWith("tp-")), color, parseFloat(fontSize) > 18];
    let isBacked = false;
    for (let one = element; one; one = one.parentElement) {
      const { backgroundColor, opacity, clipPath } = getComputedStyle(one);
      if (opacity !== "1" || clipPath !== "none") parts.push(opacity, clipPath);
      if (!isBacked && backgroundColor !== "rgba(0, 0, 0, 0)") parts.push(one.classList[0], backgroundColor);
      isBacked ||= backgroundColor.startsWith("rgb(");
    }
    return parts.join(" ");
  }

  function readLook(element) {
    // A box may show its focus on what holds it.
    const parts = [element, element.parentElement, element.parentElement.parentElement];
    const styles = parts.map((one) => getComputedStyle(one));
    return styles.map((style) => `${style.outlineStyle === "none" ? "" : style.outline} ${style.boxShadow}`).join();
  }

  return {
    isReady: () => document.readyState === "complete" && !document.querySelector("html[x-cloak], [aria-busy=true]"),

    unfold() {
      unfolded = all("details:not([open], .tp-dropdown)");
      for (const one of unfolded) one.open = true;
    },

    fold() {
      shownOnPhone = new Set(all("body *").filter(isShown));
      for (const one of unfolded) one.open = false;
    },

    hasNewParts: () => all("body *").filter((one) => isNew(`part ${nameKind(one)}`)).length > 0,

    // Marks what only a desktop shows.
    markDifferences() {
      const shown = all("body *").filter((one) => !shownOnPhone.has(one) && isShown(one));
      return mark(shown.filter((one) => isNew(`desktop ${nameKind(one)} ${one.getAttributeNames()}`)));
    },

    markColours(within) {
      const hasText = (one) => one.value || [...one.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
      // axe passes over what is switched off.
      const isRead = (one) => hasText(one) && isShown(one) && !one.closest(":disabled, [aria-disabled=true]");
      return mark(all(`${within} *`).filter((one) => isRead(one) && isNew(nameColours(one))));
    },

    tryControls(within) {
      const before = document.activeElement;
      const isUsable = (one) => isShown(one) && !one.disabled && one.getAttribute("tabindex") !== "-1";
      const fresh = all(`${within} :is(${FOCUSABLE}, ${CLICKABLE})`).filter((one) => isUsable(one) && isNew(nameControl(one)));
      const faults = fresh
        .filter((one) => !one.matches(FOCUSABLE) && !one.querySelector(FOCUSABLE) && one.textContent.trim())
        .map((one) => `Only a mouse can press ${describe(one)}`);
      if (!fresh.length) return faults;
      before.blur();
      for (const [one, look] of fresh.filter((one) => one.matches(FOCUSABLE)).map((one) => [one, readLook(one)])) {
        one.focus({ focusVisible: true, preventScroll: true });
        for (const change of one.getAnimations()) if (change instanceof CSSTransition) change.finish();
        if (readLook(one) === look) faults.push(`The focus does not show on ${describe(one)}`);
      }
      document.activeElement.blur();
      before.focus({ preventScroll: true });
      return faults;
    },

    markNextMenu(menus) {
      opener?.removeAttribute("data-walk-opener");
      for (const [selector, opens] of Object.entries(menus)) {
        for (const button of all(selector).filter(isShown)) {
          const popover = button.popoverTargetElement;
          const parts = popover ? all("input, dl, a, [data-choices]", popover).map((one) => one.type || one.localName) : [selector];
          const address = (button.dataset.details ?? button.dataset.menu)?.split("/").at(-2);
          if (!isNew(`menu ${[...new Set(parts)]} ${address}`)) continue;
          (opener = button).dataset.walkOpener = "";
          return { within: opens ?? `#${popover.id}`, name: (button.ariaLabel ?? button.textContent).trim() };
        }
      }
      return null;
    },

    async hasReturned() {
      await new Promise(requestAnimationFrame);
      const isOpen = document.querySelector(":popover-open, :modal, .tp-dropdown[open], .tp-sidebar.tp-open");
      return !isOpen && document.activeElement === opener;
    },
  };
})();
