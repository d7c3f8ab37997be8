// Returns what is wrong with the page's layout at its present size. See layout.py.
({ within, mayScroll }) => {
  const CONTROLS = "a[href], button, input, select, textarea, summary, [role=link], [role=menuitem]";
  const BOXES = "select, textarea, input:not([type=checkbox], [type=radio], [type=range], [type=file], [type=submit])";
  const SLACK = 2; // pixels
  const root = document.querySelector(within);
  const page = document.documentElement;
  const faults = new Map(); // Of the many rows that share a fault, the first stands for all.

  const remember = (work, known = new Map()) => (key) => (known.has(key) ? known : known.set(key, work(key))).get(key);
  const styleOf = remember(getComputedStyle);
  const boxOf = remember((element) => element.getBoundingClientRect());
  const emOf = (element) => parseFloat(styleOf(element).fontSize);
  const scrolls = (overflow) => overflow === "auto" || overflow === "scroll";

  function report(fault, element, text) {
    const name = (one) => one.localName + (one.id ? `#${one.id}` : one.classList[0] ? `.${one.classList[0]}` : "");
    const region = element.parentElement?.closest("[id]");
    const words = (text ?? element.ariaLabel ?? element.textContent).trim().replace(/\s+/g, " ").slice(0, 40);
    const kind = `${fault} ${name(element)}`.replace(/\d+/g, "");
    if (!faults.has(kind)) faults.set(kind, `${fault}: ${name(element)} "${words}"${region ? ` in #${region.id}` : ""}`);
  }

  // The element and those around it that can cut it off, innermost first.
  const framesOf = remember((element) => {
    const { position } = styleOf(element);
    let outer = position === "fixed" || element.matches(":popover-open, :modal") ? null : element.parentElement;
    while (outer && position === "absolute" && styleOf(outer).position === "static") outer = outer.parentElement;
    return [element, ...(outer && outer !== document.body && outer !== page ? framesOf(outer) : [])];
  });

  const isForReaders = (one) => styleOf(one).clipPath === "inset(50%)" || styleOf(one).clip === "rect(0px, 0px, 0px, 0px)";
  const isShown = remember((element) =>
    element.checkVisibility({ visibilityProperty: true, opacityProperty: true }) && !framesOf(element).some(isForReaders));

  // What is left of a rectangle, and whether its cut is marked. What scrolling can bring into view is not cut.
  function clip({ left, right, top, bottom }, frames, { asScrolled = false } = {}) {
    let isFreeX = false, isFreeY = false, isMarked = false;
    for (const frame of frames) {
      const style = styleOf(frame);
      if (style.overflow === "visible" || style.display === "inline" || style.display === "contents") continue;
      const box = boxOf(frame);
      isFreeX ||= !asScrolled && scrolls(style.overflowX);
      isFreeY ||= !asScrolled && scrolls(style.overflowY);
      isMarked ||= style.textOverflow === "ellipsis" || style.webkitLineClamp !== "none";
      if (!isFreeX && style.overflowX !== "visible") [left, right] = [Math.max(left, box.left), Math.min(right, box.right)];
      if (!isFreeY && style.overflowY !== "visible") [top, bottom] = [Math.max(top, box.top), Math.min(bottom, box.bottom)];
    }
    if (!isFreeX) [left, right] = [Math.max(left, 0), Math.min(right, page.clientWidth)];
    if (!isFreeY && styleOf(frames.at(-1) ?? page).position === "fixed") [top, bottom] = [Math.max(top, 0), Math.min(bottom, innerHeight)];
    return { left, right, top, bottom, width: Math.max(right - left, 0), height: Math.max(bottom - top, 0), isMarked };
  }

  function checkScrolling() {
    if (page.scrollWidth > page.clientWidth) faults.set("page", `The page scrolls sideways by ${page.scrollWidth - page.clientWidth} px`);
    for (const element of [root, ...root.querySelectorAll("*")]) {
      const excess = element.scrollWidth - element.clientWidth;
      if (excess > SLACK && scrolls(styleOf(element).overflowX) && isShown(element) && !element.closest(mayScroll)) {
        report(`Scrolls sideways by ${excess} px`, element);
      }
    }
  }

  function checkText() {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    const range = new Range();
    const drawn = [];
    while (walker.nextNode()) {
      const { data, parentElement: parent } = walker.currentNode;
      const text = data.trim();
      if (!text || parent.closest("svg, select, textarea") || !isShown(parent)) continue;
      range.selectNodeContents(walker.currentNode);
      const rects = [...range.getClientRects()].filter((rect) => rect.width);
      if (!rects.length) continue;
      const [whole, em, frames] = [range.getBoundingClientRect(), emOf(parent), framesOf(parent)];
      const lines = new Set(rects.map((rect) => Math.round(rect.top))).size;
      const left = clip(whole, frames);
      const breaksWords = lines > text.split(/[\s-]+/).length;
      if ((breaksWords && whole.width < 6 * em) || (lines > 3 && whole.width < 9 * em)) {
        report(`Text is crushed to ${lines} lines of ${Math.round(whole.width)} px`, parent, text);
      } else if (left.isMarked ? left.width < whole.width - SLACK && isTooShort(frames, em) : isCut(whole, left, em / 3)) {
        report(`Text is cut to ${Math.round(left.width)} by ${Math.round(left.height)} px`, parent, text);
      }
      // What floats or sticks lies over the rest on purpose.
      const layer = frames.find((frame) => ["fixed", "sticky"].includes(styleOf(frame).position));
      for (const rect of rects) drawn.push({ ...clip(rect, frames, { asScrolled: true }), parent, text, layer, em });
    }
    drawn.sort((one, other) => one.top - other.top);
    drawn.forEach((one, at) => {
      for (let next = at + 1; drawn[next]?.top < one.bottom - one.em / 2; next++) {
        const other = drawn[next];
        const shared = Math.min(one.right, other.right) - Math.max(one.left, other.left);
        if (shared > SLACK && other.height > one.em / 2 && one.layer === other.layer && one.parent !== other.parent) {
          report(`Text overlaps "${other.text.slice(0, 20)}"`, one.parent, one.text);
        }
      }
    });
  }

  const isCut = (whole, left, slack) => left.width < whole.width - SLACK || left.height < whole.height - slack;

  // An ellipsis is fine where enough stands before it.
  function isTooShort(frames, em) {
    const at = frames.findIndex((one) => styleOf(one).textOverflow === "ellipsis" || styleOf(one).webkitLineClamp !== "none");
    return clip(boxOf(frames[at]), frames.slice(at + 1)).width < 6 * em;
  }

  function isClipped(control) {
    const box = boxOf(control);
    const left = clip(box, framesOf(control).slice(1));
    if (left.isMarked ? left.width < Math.min(box.width, 24) - SLACK : isCut(box, left, emOf(control) / 3)) return true;
    if (!control.matches(BOXES)) return false;
    const { paddingLeft, paddingRight } = styleOf(control);
    const room = control.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight);
    const letters = (control.selectedOptions?.[0]?.text ?? control.value).length || 8;
    return room < (Math.min(letters, 8) * emOf(control)) / 2;
  }

  function findCover(control) {
    const probe = () => {
      const rects = [...control.getClientRects()].filter((rect) => rect.width);
      const { left, top, height, width } = rects[0] ?? control.getBoundingClientRect();
      // The end of a long link may lie behind an ellipsis.
      const found = document.elementFromPoint(left + Math.min(width / 2, 16), top + Math.min(height / 2, 16));
      return found && (control.contains(found) || found.closest("label")?.control === control) ? null : (found ?? page);
    };
    if (!probe()) return null;
    control.scrollIntoView({ block: "center", inline: "start", behavior: "instant" });
    if (!probe()) return null;
    control.scrollIntoView({ block: "start", inline: "center", behavior: "instant" });
    return probe();
  }

  function checkControls() {
    const controls = [...root.querySelectorAll(CONTROLS)].filter((one) => isShown(one) && !one.closest("[aria-hidden=true]"));
    const whole = controls.filter((control) => !isClipped(control) || report("A control is clipped", control));
    const places = [page, ...document.body.querySelectorAll("*")]
      .filter((one) => one.scrollHeight > one.clientHeight || one.scrollWidth > one.clientWidth)
      .map((one) => [one, one.scrollLeft, one.scrollTop]);
    for (const control of whole.filter((one) => styleOf(one).pointerEvents !== "none")) {
      const cover = findCover(control);
      if (cover) report(`A control is covered by ${cover.localName}${cover.classList[0] ? `.${cover.classList[0]}` : ""}`, control);
    }
    for (const [one, left, top] of places) one.scrollTo({ left, top, behavior: "instant" });
  }

  checkScrolling();
  checkText();
  checkControls(); // last, since it scrolls
  return [...faults.values()];
}
