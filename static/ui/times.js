// Makes each <time data-show> say "3 min ago". The server writes the exact time, so its HTML never depends on the clock.
{
  const EXACT_KEY = "towpath:exact-times";
  const [SECOND, MINUTE, HOUR, DAY] = [1000, 60000, 3600000, 86400000];
  const tapped = new Set();
  let isExact = localStorage.getItem(EXACT_KEY) === "true";

  // The browser's clock may be wrong, so ages are counted on the server's.
  const receivedAt = Date.now() - performance.now() + (performance.getEntriesByType("navigation")[0]?.responseStart ?? 0);
  let skew = Date.parse(document.currentScript.dataset.now) - receivedAt;
  document.addEventListener("towpath:polled", ({ detail }) => {
    const seen = Date.parse(detail.date) - Date.now();
    // The header has whole seconds and may be late, so it corrects only a clock that has jumped.
    if (Math.abs(seen - skew) > 30 * SECOND) skew = seen;
  });

  // The units are those of format_age and format_duration, in apps/core/formats.py.
  function formatAge(ms) {
    if (ms < MINUTE) return "under 1 min";
    if (ms < 2 * HOUR) return `${Math.floor(ms / MINUTE)} min`;
    return ms < 2 * DAY ? `${Math.floor(ms / HOUR)} h` : `${Math.floor(ms / DAY).toLocaleString("en")} days`;
  }

  function formatElapsed(ms) {
    const split = (large, small) => [Math.floor(ms / large), `${Math.floor((ms % large) / small)}`.padStart(2, "0")];
    if (ms < MINUTE) return `${Math.max(Math.floor(ms / SECOND), 0)} s`;
    return ms < HOUR ? `${split(MINUTE, SECOND).join(" min ")} s` : `${split(HOUR, MINUTE).join(" h ")} min`;
  }

  function describe(time, ms) {
    const exact = time.dateTime.slice(0, 19).replace("T", " ");
    const wantsExact = isExact !== tapped.has(time.dateTime);
    switch (time.dataset.show) {
      case "elapsed":
        return formatElapsed(ms);
      case "brief":
        return formatAge(ms).replace("under ", "<").replace("days", "d");
      case "age":
        return wantsExact ? `from ${exact}` : `${formatAge(ms)} old`;
      default:
        if (wantsExact) return exact;
        if (Math.abs(ms) > 60 * DAY) return exact.slice(0, 10);
        // A moment that has just passed can seem a little ahead.
        if (ms < -5 * SECOND) return `in ${formatAge(-ms)}`;
        return ms < MINUTE ? "just now" : `${formatAge(ms)} ago`;
    }
  }

  function draw() {
    const now = Date.now() + skew;
    for (const time of document.querySelectorAll("time[data-show]")) {
      const text = describe(time, now - Date.parse(time.dateTime));
      if (time.textContent !== text) time.textContent = text;
    }
    for (const bar of document.querySelectorAll("progress[data-since]")) bar.value = (now - Date.parse(bar.dataset.since)) / SECOND;
    document.documentElement.toggleAttribute("data-exact-times", isExact);
    document.getElementById("tp-zone")?.setAttribute("aria-pressed", isExact);
    observer.takeRecords();
  }

  // It draws what an update brings before the browser paints it.
  const observer = new MutationObserver(draw);
  observer.observe(document.documentElement, { subtree: true, childList: true, characterData: true, attributeFilter: ["datetime", "value"] });
  setInterval(() => document.hidden || draw(), SECOND);
  document.addEventListener("visibilitychange", draw);

  document.addEventListener("click", ({ target }) => {
    if (target.closest("#tp-zone")) {
      localStorage.setItem(EXACT_KEY, (isExact = !isExact));
      tapped.clear();
    } else if (target.matches("time[data-show]") && !target.closest("a, button") && matchMedia("(hover: none)").matches) {
      // A finger cannot hover for the tooltip.
      if (!tapped.delete(target.dateTime)) tapped.add(target.dateTime);
    } else return;
    draw();
  });
}
