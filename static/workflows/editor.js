// Highlights the YAML under its textarea, and has the server check it as it is typed.
(() => {
  const form = document.getElementById("editor");
  const area = form.elements.source;
  const [layer, list, diagram, state] = ["lines", "problems", "diagram", "state"].map((name) =>
    document.getElementById(`editor-${name}`),
  );
  const TOKENS = new RegExp(
    [
      /(?<comment>(?<=^|\s)#.*)/,
      /(?<key>(?<=^\s*(?:- +)*|[{,]\s*)[\w.<-]+(?=:(?:\s|$)))/,
      /(?<text>(?<=^|[\s[{,])(?:"(?:[^"\\]|\\.)*"|'[^']*'))/,
      /(?<value>\{\{.*?\}\}|(?<=[:,[-] *)(?<![\w][-:])(?:-?[\d.]+|true|false|null|[&*][\w-]+)(?= *(?:$|[,\]}#])))/,
      /(?<mark>[{}[\],]|(?<=^\s*)-(?= ))/,
    ].map((part) => part.source).join("|"),
    "g",
  );
  const LONGEST_COLOURED = 1000;
  const SENT = "towpath-editor-sent";
  const saved = "unsaved" in form.dataset ? null : area.value;
  const isUnsaved = () => area.value !== saved;
  let drawn = [], timer, pendingCheck, isLeaving = false;

  function make(tag, className, text) {
    return Object.assign(document.createElement(tag), { className, textContent: text });
  }

  function drawLine(text, isBlock) {
    if (isBlock || text.length > LONGEST_COLOURED) return make("div", isBlock ? "tp-yaml-text" : "", text);
    const line = make("div", "", "");
    let done = 0;
    for (const found of text.matchAll(TOKENS)) {
      const kind = Object.keys(found.groups).find((name) => found.groups[name]);
      line.append(text.slice(done, found.index), make("span", `tp-yaml-${kind}`, found[0]));
      done = found.index + found[0].length;
    }
    line.append(text.slice(done));
    return line;
  }

  // Only the lines between the first and the last that changed are drawn again.
  function draw() {
    let blockIndent = Infinity;
    const lines = area.value.split("\n").map((text) => {
      const isBlock = !text.trim() || text.search(/\S/) > blockIndent;
      if (!isBlock) blockIndent = /: [|>][-+\d]*\s*$/.test(text) ? text.search(/[^\s-]/) : Infinity;
      return (isBlock ? "|" : " ") + text;
    });
    const shared = Math.min(lines.length, drawn.length);
    let head = 0, tail = 0;
    while (head < shared && lines[head] === drawn[head]) head++;
    while (head + tail < shared && lines.at(-1 - tail) === drawn.at(-1 - tail)) tail++;
    [...layer.children].slice(head, drawn.length - tail).forEach((line) => line.remove());
    const fresh = new DocumentFragment();
    for (const line of lines.slice(head, lines.length - tail)) fresh.append(drawLine(line.slice(1), line[0] === "|"));
    layer.insertBefore(fresh, layer.children[head] ?? null);
    drawn = lines;
    area.scrollTo(0, 0);
  }

  function goTo(number) {
    const start = area.value.split("\n").slice(0, number - 1).reduce((sum, line) => sum + line.length + 1, 0);
    area.focus();
    area.setSelectionRange(start, start);
    layer.children[number - 1]?.scrollIntoView({ block: "nearest", inline: "start" });
  }

  function show({ problems, diagram: drawing }) {
    layer.querySelectorAll(".tp-bad").forEach((line) => line.classList.remove("tp-bad"));
    list.replaceChildren();
    for (const { line, message } of problems) {
      (layer.children[line - 1] ?? layer.lastChild).classList.add("tp-bad");
      const button = Object.assign(make("button", "", `Line ${line}: ${message}`), { type: "button" });
      button.addEventListener("click", () => goTo(line));
      list.appendChild(make("li", "", "")).append(button);
    }
    if (drawing) diagram.innerHTML = drawing;
    diagram.classList.toggle("tp-outdated", !drawing);
    const summary = problems.length ? `${problems.length} problem${problems.length > 1 ? "s" : ""}` : "Valid";
    // A screen reader would repeat it after every pause in typing.
    const words = summary + (isUnsaved() ? ", not saved" : "");
    if (state.textContent !== words) state.textContent = words;
    state.className = problems.length ? "tp-bad" : "tp-good";
  }

  // Signing in again, in another tab, replaces the token that this page was given.
  function renewToken() {
    const token = document.cookie.match(/(?:^|; )csrftoken=([^;]+)/);
    if (token) form.elements.csrfmiddlewaretoken.value = token[1];
  }

  // A Save is lost if the session has expired or the server is down, so the tab keeps the text for recovery.
  function keepSent() {
    const base = form.querySelector("input[name=base_version]").value;
    sessionStorage.setItem(SENT, JSON.stringify({ subject: form.dataset.subject, base, text: area.value }));
  }

  function recoverSent() {
    const sent = JSON.parse(sessionStorage.getItem(SENT));
    const hasArrived = "posted" in form.dataset || sent?.text === area.value;
    if (!sent || (!hasArrived && sent.subject !== form.dataset.subject)) return;
    sessionStorage.removeItem(SENT);
    if (hasArrived) return;
    area.value = sent.text;
    form.querySelector("input[name=base_version]").value = sent.base;
    document.getElementById("editor-recovered").hidden = false;
  }

  async function check() {
    pendingCheck = new AbortController();
    renewToken();
    try {
      const body = new URLSearchParams(new FormData(form));
      show(await (await fetch(form.dataset.check, { method: "POST", body, signal: pendingCheck.signal })).json());
    } catch (error) {
      if (error.name === "AbortError") return;
      state.textContent = "Could not check. You may be offline or signed out.";
      state.className = "tp-warning";
    }
  }

  recoverSent();
  draw();
  if (!form.dataset.check) return;
  check();
  area.addEventListener("input", () => {
    draw();
    pendingCheck.abort();
    clearTimeout(timer);
    timer = setTimeout(check, 350);
  });
  area.addEventListener("keydown", (event) => {
    if (event.key === "s" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      document.getElementById("editor-save")?.click();
    } else if (event.key === "Enter" && !event.isComposing) {
      event.preventDefault();
      const line = area.value.slice(0, area.selectionStart).split("\n").pop();
      const indent = line.match(/^ *(- )?/)[0].length + (/:( [|>])?$/.test(line) ? 2 : 0);
      // Unlike setting the value, this keeps Undo working.
      document.execCommand("insertText", false, `\n${" ".repeat(indent)}`);
    }
  });
  form.addEventListener("submit", () => {
    isLeaving = true;
    renewToken();
    keepSent();
  });
  addEventListener("pageshow", () => (isLeaving = false));
  addEventListener("beforeunload", (event) => {
    if (isUnsaved() && !isLeaving) event.preventDefault();
  });
})();
