// Keeps a page up to date, uses the reader's time zone, and helps with signing in. Everything else works without it.
//
// A part marked data-live is replaced when the server's copy of it has changed, unless that would move or wipe what
// the reader is using. A list with buttons is never replaced: a click must land on the call that was read.

const REFRESH_MS = 2000;

const liveParts = (root) => [...root.querySelectorAll("[data-live]")];
const versionOf = (part) => part.dataset.version ?? part.outerHTML;
const served = new Map(liveParts(document).map((part) => [part.id, versionOf(part)]));
const source = document.querySelector("[data-source]")?.dataset.source ?? location.href;
const recovers = document.getElementById("recovers");
const liveSwitch = document.querySelector("#live-switch input");

function showLocalTimes(root) {
  for (const element of root.querySelectorAll("time")) {
    const when = new Date(element.dateTime);
    const today = when.toDateString() === new Date().toDateString();
    const day = today ? {} : { month: "short", day: "numeric" };
    const year = when.getFullYear() === new Date().getFullYear() ? {} : { year: "numeric" };
    element.title = element.textContent;
    element.textContent = when.toLocaleString([], {
      ...year,
      ...day,
      hour: "2-digit",
      minute: "2-digit",
      second: "2-digit",
      hourCycle: "h23",
    });
  }
}

function isEdited(field) {
  if (field.options) return field.selectedIndex !== Math.max([...field.options].findIndex((each) => each.defaultSelected), 0);
  const toggles = field.type === "radio" || field.type === "checkbox";
  return toggles ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
}

function mayReplace(part) {
  const rule = part.dataset.live;
  if (rule === "always" || rule === "never") return rule === "always";
  const selection = getSelection();
  return !(
    part.contains(document.activeElement) ||
    part.querySelector(rule === "unless-pointed" ? "tbody:hover, article:hover" : "form:hover") ||
    (!selection.isCollapsed && selection.containsNode(part, true)) ||
    [...part.querySelectorAll("input, textarea, select")].some(isEdited)
  );
}

function update(page) {
  let held = false;
  for (const fresh of liveParts(page)) {
    const part = document.getElementById(fresh.id);
    if (!part?.dataset.live || served.get(fresh.id) === versionOf(fresh)) continue;
    if (mayReplace(part)) {
      served.set(fresh.id, versionOf(fresh));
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
  if (recovers) return location.reload();
  update(new DOMParser().parseFromString(await response.text(), "text/html"));
}

async function keepFresh() {
  const began = performance.now();
  if ((recovers || liveSwitch.checked) && !document.hidden) {
    const offline = document.getElementById("offline");
    await refresh().then(
      () => (offline.hidden = true),
      () => (offline.hidden = Boolean(recovers)),
    );
  }
  // A page that is slow to make is asked for less often.
  setTimeout(keepFresh, Math.min(Math.max(REFRESH_MS, 5 * (performance.now() - began)), 10000));
}

// A day in the search is the reader's own, so the form says how far from UTC that day begins or ends.
function sendZones({ formData }) {
  for (const [name, time] of [["from", "T00:00"], ["to", "T24:00"]]) {
    if (formData.get(name)) formData.set(`${name}_zone`, -new Date(formData.get(name) + time).getTimezoneOffset());
  }
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
}

// The cookie goes only to paths under the sign-in's root. A plain address, or a colleague's, is taken there.
async function returnToRoot(next) {
  const root = localStorage.getItem("root");
  if (!root) return;
  const response = await fetch(root + next, { method: "HEAD", redirect: "manual", headers: { "X-Refresh": "1" } });
  if (response.type !== "opaqueredirect") location.replace(root + next);
}

function offerKeyFile(picker) {
  picker.parentElement.hidden = false;
  picker.addEventListener("change", async () => {
    picker.form.elements.key.value = (await picker.files[0]?.slice(0, 8192).text()) ?? "";
  });
}

for (const shell of document.querySelectorAll("[data-root]")) localStorage.setItem("root", shell.dataset.root);
for (const gate of document.querySelectorAll("[data-next]")) returnToRoot(gate.dataset.next);
document.querySelectorAll("#key-file").forEach(offerKeyFile);
document.querySelector("[role=search]")?.addEventListener("formdata", sendZones);
showLocalTimes(document);
if (served.size) {
  document.querySelector("#changed a").href = source.split("#")[0];
  liveSwitch.parentElement.hidden = false;
}
if (served.size || recovers) setTimeout(keepFresh, REFRESH_MS);
