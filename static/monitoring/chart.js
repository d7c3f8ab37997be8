// Draws each element that has data-chart, and again when its figures or the theme change.
const drawn = new Map(); // By canvas: its chart, and what it was drawn from.

function configure(figures) {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--tp-${name}`).trim();
  const bars = (label, data, tone) => ({ label, data, backgroundColor: colour(tone), pointStyle: "rect", maxBarThickness: 36, order: 1 });
  const ticks = { color: colour("subtle") };
  // A step that fails keeps none of its rows, though it may have rejected only one.
  const rolledBack = figures.received.map((all, at) =>
    Math.max(all - figures.ingested[at] - figures.skipped[at] - figures.failed[at], 0));
  const rate = {
    type: "line", label: "Ingested rate", yAxisID: "rate", clip: false, borderWidth: 1.5, pointRadius: 2.5,
    data: figures.rate.map((share) => (share === null ? null : Math.floor(share * 1000 + 1e-9) / 10)),
    borderColor: colour("good"), backgroundColor: colour("good"),
  };
  const failures = {
    type: "line", label: "A run failed", yAxisID: "rate", clip: false, showLine: false, pointStyle: "crossRot",
    pointRadius: 5, borderWidth: 2, borderColor: colour("bad"), backgroundColor: colour("bad"),
    data: figures.has_failed.map((hasFailed) => (hasFailed ? 0 : null)),
  };
  const datasets = [
    bars("Ingested", figures.ingested, "link"),
    bars("Skipped", figures.skipped, "edge"),
    { ...bars("Failed", figures.failed.map((count) => count || null), "bad"), minBarLength: 3 },
    bars("Rolled back", rolledBack, "warn"),
    rate,
    ...(figures.has_failed.includes(true) ? [failures] : []),
  ];
  const callbacks = {
    title: ([item]) => figures.titles[item.dataIndex],
    label: ({ dataset, raw }) => dataset.showLine === false
      ? dataset.label
      : `${dataset.label}: ${(raw ?? 0).toLocaleString("en")}${dataset.yAxisID === "rate" ? "%" : ""}`,
    footer: ([item]) => `Received: ${figures.received[item.dataIndex].toLocaleString("en")}`,
  };
  return {
    type: "bar",
    data: { labels: figures.labels, datasets },
    options: {
      animation: false,
      maintainAspectRatio: false,
      locale: "en",
      interaction: { mode: "index", intersect: false },
      plugins: {
        legend: { align: "end", labels: { color: colour("text"), boxWidth: 10, boxHeight: 10, usePointStyle: true } },
        tooltip: { callbacks, filter: ({ raw }) => raw !== null },
      },
      scales: {
        x: { stacked: true, grid: { display: false }, ticks: { ...ticks, maxRotation: 0, autoSkipPadding: 16 } },
        y: { stacked: true, grid: { color: colour("line") }, ticks: { ...ticks, precision: 0, maxTicksLimit: 6 } },
        rate: {
          position: "right", min: 0, max: 100, grid: { display: false },
          ticks: { ...ticks, stepSize: 25, callback: (value) => `${value}%` },
        },
      },
    },
  };
}

function draw() {
  for (const [canvas, { chart }] of drawn) {
    if (!canvas.isConnected && drawn.delete(canvas)) chart.destroy();
  }
  for (const box of document.querySelectorAll(".tp-chart")) {
    const canvas = box.querySelector("canvas");
    const from = box.dataset.chart + document.documentElement.classList.contains("dark");
    if (drawn.get(canvas)?.from === from) continue;
    drawn.get(canvas)?.chart.destroy();
    drawn.set(canvas, { from, chart: new Chart(canvas, configure(JSON.parse(box.dataset.chart))) });
  }
}

window.addEventListener("load", () => {
  draw();
  document.addEventListener("htmx:afterSettle", draw);
  new MutationObserver(draw).observe(document.documentElement, { attributeFilter: ["class"] });
});
