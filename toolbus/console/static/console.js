// Keeps a page up to date, and shows times in the reader's zone. Everything else works without it.
//
// A part marked data-live is replaced when the server's copy of it has changed, unless that would move or wipe what
// the reader is using. A list with buttons is never replaced: a click must land on the call that was read.

const REFRESH_MS = 2000;

const liveParts = (root) => [...root.querySelectorAll("[data-live]")];
const served = new Map(liveParts(document).map((part) => [part.id, part.outerHTML]));
const source = document.querySelector("[data-source]")?.dataset.source ?? location.href;
const liveSwitch = document.querySelector("#live-switch input");

function showLocalTimes(root) {
  for (const element of root.querySelectorAll("time")) {
    const when = new Date(element.dateTime);
    const today = when.toDateString() === new Date().toDateString();
    const day = today ? {} : { month: "short", day: "numeric" };
    element.title = element.textContent;
    element.textContent = when.toLocaleString([], {
      ...day,
      hour: "2-digit",
      minute: "2-digit",
      second: "2-digit",
      hourCycle: "h23",
    });
  }
}

function isEdited(field) {
  const toggles = field.type === "radio" || field.type === "checkbox";
  return toggles ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
}

function mayReplace(part) {
  const rule = part.dataset.live;
  if (rule === "always" || rule === "never") return rule === "always";
  const selection = getSelection();
  return !(
    part.contains(document.activeElement) ||
    part.querySelector(rule === "unless-pointed" ? "tbody:hover" : "form:hover") ||
    (!selection.isCollapsed && selection.containsNode(part, true)) ||
    [...part.querySelectorAll("input, textarea")].some(isEdited)
  );
}

function update(page) {
  let held = false;
  for (const fresh of liveParts(page)) {
    const part = document.getElementById(fresh.id);
    if (!part || served.get(fresh.id) === fresh.outerHTML) continue;
    if (mayReplace(part)) {
      served.set(fresh.id, fresh.outerHTML);
      showLocalTimes(fresh);
      part.replaceWith(fresh);
    } else {
      held = true;
    }
  }
  document.getElementById("changed").hidden = !held;
}

async function refresh() {
  const response = await fetch(source, { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(15000) });
  if (response.redirected) return location.assign(response.url);
  if (!response.ok) throw new Error(response.statusText);
  update(new DOMParser().parseFromString(await response.text(), "text/html"));
}

async function keepFresh() {
  const began = performance.now();
  if (liveSwitch.checked && !document.hidden) {
    const offline = document.getElementById("offline");
    await refresh().then(
      () => (offline.hidden = true),
      () => (offline.hidden = false),
    );
  }
  // A page that is slow to make is asked for less often.
  setTimeout(keepFresh, Math.min(Math.max(REFRESH_MS, 5 * (performance.now() - began)), 10000));
}

showLocalTimes(document);
if (served.size) {
  document.querySelector("#changed a").href = source.split("#")[0];
  liveSwitch.parentElement.hidden = false;
  setTimeout(keepFresh, REFRESH_MS);
}
