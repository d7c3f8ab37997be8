// Makes each <time data-show> say "3 min ago". The server writes the exact time, so its HTML never depends on the clock.
{
  const EXACT_KEY = "towpath:exact-times";
  const [SECOND, MINUTE, HOUR, DAY] = [1000, 60000, 3600000, 86400000];
  const SILENCE = 15 * SECOND; // A live page polls at least every 10 s.
  const tapped = new Set();
  let isExact = localStorage.getItem(EXACT_KEY) === "true";

  // The browser's clock may be wrong, so ages are counted on the server's.
  const receivedAt = Date.now() - performance.now() + (performance.getEntriesByType("navigation")[0]?.responseStart ?? 0);
  let heardAt = Date.parse(document.currentScript.dataset.now);
  let countedTo = heardAt;
  let skew = heardAt - receivedAt;
  document.addEventListener("towpath:polled", ({ detail }) => {
    const seen = Date.parse(detail.date) - Date.now();
    // The header has whole seconds and may be late, so it sets the clock back only if that has jumped.
    if (seen > skew || seen < skew - 30 * SECOND) skew = seen;
    heardAt = Date.now() + skew;
  });

  // The units are those of format_age and format_duration, in apps/core/formats.py.
  function formatAge(ms, round = Math.floor) {
    if (ms < MINUTE) return "under 1 min";
    if (ms < 2 * HOUR) return `${round(ms / MINUTE)} min`;
    return ms < 2 * DAY ? `${round(ms / HOUR)} h` : `${round(ms / DAY).toLocaleString("en")} days`;
  }

  function formatElapsed(ms) {
    const split = (large, small) => [Math.floor(ms / large), `${Math.floor((ms % large) / small)}`.padStart(2, "0")];
    if (ms < MINUTE) return `${Math.max(Math.floor(ms / SECOND), 0)} s`;
    return ms < HOUR ? `${split(MINUTE, SECOND).join(" min ")} s` : `${split(HOUR, MINUTE).join(" h ")} min`;
  }

  function describe(time, now) {
    const ms = now - Date.parse(time.dateTime);
    const exact = time.dateTime.slice(0, 19).replace("T", " ");
    const wantsExact = isExact !== tapped.has(time.dateTime);
    switch (time.dataset.show) {
      case "elapsed":
        return formatElapsed(countedTo - Date.parse(time.dateTime));
      case "brief":
        return formatAge(ms).replace("under ", "<").replace("days", "d");
      case "age":
        return wantsExact ? `from ${exact}` : `${formatAge(ms)} old`;
      default:
        if (wantsExact) return exact;
        if (Math.abs(ms) > 60 * DAY) return exact.slice(0, 10);
        // A moment that has just passed can seem a little ahead.
        if (ms < -5 * SECOND) return `in ${formatAge(-ms, Math.round)}`;
        if (time.dataset.show === "due") return ms < MINUTE ? "now" : `${formatAge(ms)} overdue`;
        return ms < MINUTE ? "just now" : `${formatAge(ms)} ago`;
    }
  }

  function draw() {
    const now = Date.now() + skew;
    // A run may have ended unseen, so its duration counts only while the page is being updated.
    if (document.querySelector("[data-every]") && document.getElementById("tp-stale").hidden) countedTo = Math.min(now, heardAt + SILENCE);
    for (const time of document.querySelectorAll("time[data-show]")) {
      const text = describe(time, now);
      if (time.textContent !== text) time.textContent = text;
    }
    for (const bar of document.querySelectorAll("progress[data-since]")) bar.value = (countedTo - Date.parse(bar.dataset.since)) / SECOND;
    document.documentElement.toggleAttribute("data-exact-times", isExact);
    document.getElementById("tp-zone")?.setAttribute("aria-pressed", isExact);
    observer.takeRecords();
  }

  // It draws what an update brings before the browser paints it.
  const observer = new MutationObserver(draw);
  observer.observe(document.documentElement, { subtree: true, childList: true, characterData: true, attributeFilter: ["datetime", "value"] });
  setInterval(() => document.hidden || draw(), SECOND);
  document.addEventListener("visibilitychange", draw);

  document.addEventListener("click", ({ target, pointerType }) => {
    const isTap = pointerType === "touch" || matchMedia("(hover: none)").matches;
    if (target.closest("#tp-zone")) {
      localStorage.setItem(EXACT_KEY, (isExact = !isExact));
      tapped.clear();
    } else if (target.matches("time[data-show]") && !target.closest("a, button") && isTap) {
      // A finger cannot hover for the tooltip.
      if (!tapped.delete(target.dateTime)) tapped.add(target.dateTime);
    } else return;
    draw();
  });
}
