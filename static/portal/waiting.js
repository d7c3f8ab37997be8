// Polls until a worker has replied, and then sends the page's request again with everything that was typed.
const POLL_MS = 300;
const panel = document.querySelector("#tp-waiting");
const { url } = panel.dataset;
const retry = panel.querySelector("[data-resend]");
let isLeaving = false;

function resend() {
  if (isLeaving) return;
  isLeaving = true;
  const form = panel.querySelector("form");
  // A field named "submit" would hide the method.
  if (form) HTMLFormElement.prototype.submit.call(form);
  else location.replace(url);
}

async function poll() {
  const state = await fetch(url, { headers: { "Towpath-Poll": "1" } })
    .then(async (response) => (await response.json()).state)
    .catch(() => "failed");
  if (state === "waiting") setTimeout(poll, POLL_MS);
  else if (state === "ready") resend();
  else offerRetry();
}

// The request may have been carried out already, so only the user may send it again.
function offerRetry() {
  panel.querySelector("[role=status]").hidden = true;
  panel.querySelector("[role=alert]").hidden = retry.hidden = false;
}

retry.addEventListener("click", resend);
panel.querySelector("[data-go-back]").addEventListener("click", () => {
  isLeaving = true;
  history.back();
});
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  isLeaving = false;
  offerRetry();
});
poll();
