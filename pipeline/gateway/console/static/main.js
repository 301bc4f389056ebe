// The frame around the views: navigation, the theme, the key, and the banner for a lost gateway.

import { chosenModel, hasKey } from "./api.js";
import { badge, h, labelled, show } from "./dom.js";
import { pipelineView } from "./pipeline.js";
import { requestView } from "./request.js";
import { requestsView } from "./requests.js";
import { monitor } from "./status.js";
import { tryView } from "./try.js";

const VIEWS = { try: tryView, pipeline: pipelineView, requests: requestsView };
const THEMES = ["auto", "light", "dark"];
const main = document.querySelector("main");
const [banner, deployment, theme, forgetKey] = ["banner", "deployment", "theme", "forget-key"].map((id) =>
  document.getElementById(id),
);
let leaving = new AbortController();
let asksForKey = false;

function route() {
  leaving.abort();
  leaving = new AbortController();
  const [path, query] = location.hash.split("?");
  const [, wanted, id] = path.split("/");
  const name = Object.hasOwn(VIEWS, wanted) ? wanted : "try";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Headrace`;
  }
  if (asksForKey) {
    main.replaceChildren(keyForm());
    main.querySelector("input").focus();
  } else if (name === "requests" && id) main.replaceChildren(requestView(leaving.signal, id));
  else main.replaceChildren(VIEWS[name](leaving.signal, new URLSearchParams(query)));
}

function keyForm() {
  const input = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const refusal = h("p.note.bad", { role: "alert" });
  async function submit(event) {
    event.preventDefault();
    sessionStorage.clear(); // The conversation may be another tenant's.
    sessionStorage.setItem("key", input.value.trim());
    await monitor.refresh();
    show(refusal, monitor.error?.status === 401 && "The gateway does not accept this key.");
  }
  return h(
    "form.card.stack.key-form",
    { onsubmit: submit },
    h("h1", "This gateway needs a key"),
    h("p.muted", "You will see the requests of its tenant alone. The key is kept until you close this tab."),
    labelled("API key", input),
    refusal,
    h("button.primary", "Continue"),
  );
}

function modelChooser({ model, models }) {
  if (models.length < 2) return h("span.model", model);
  const choose = (event) => (location.search = new URLSearchParams({ model: event.target.value }));
  const choices = models.map((name) => h("option", { selected: name === (chosenModel() ?? model) }, name));
  return h("select", { "aria-label": "Model", onchange: choose }, choices);
}

function showStatus() {
  const { status, error } = monitor;
  const isLocked = error?.status === 401;
  if (isLocked !== asksForKey && (isLocked || !error)) {
    asksForKey = isLocked;
    route();
  }
  const isLost = Boolean(error) && !isLocked;
  document.body.classList.toggle("disconnected", isLost);
  const wayOut = error?.code === "model_not_found" && [" ", h("a", { href: "./" }, "Open the default model.")];
  show(banner, isLost && (error.isPassing ? `Disconnected. ${error.message} Trying again…` : error.message), wayOut);
  forgetKey.hidden = asksForKey || !hasKey();
  if (!status || asksForKey) return show(deployment);
  const health = status.healthy ? badge("Healthy", "good") : badge("Not serving", "bad");
  const tenant = hasKey() && h("span.model", `tenant ${status.tenant}`);
  show(deployment, modelChooser(status), tenant, isLost ? badge("Disconnected", "warn") : health);
}

function setTheme(name) {
  localStorage.setItem("theme", name);
  document.documentElement.dataset.theme = name;
  theme.textContent = `Theme: ${name}`;
}

theme.onclick = () => setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
forgetKey.onclick = () => {
  leaving.abort();
  sessionStorage.clear();
  location.reload();
};
addEventListener("hashchange", () => {
  route();
  if (document.activeElement === document.body) main.focus();
});
setTheme(localStorage.getItem("theme") ?? "auto");
route();
monitor.watch(undefined, showStatus);
monitor.start();
