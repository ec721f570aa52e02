// The console works without this file. It keeps pages current, and says when it cannot.
//
// A page is polled by fetching it again. A part marked `data-live` holds no decision, and is
// replaced. A part with a `data-stamp` is never replaced: if its stamp differs, it is marked as
// outdated, so that no one approves something other than what they have read.
"use strict";

const { source, every } = document.body.dataset;
const offline = document.getElementById("offline");
let answeredAt = new Date();

function warn(text) {
  if (offline.textContent !== text) offline.textContent = text;
  offline.hidden = !text;
}

async function ask(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(8000) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response;
}

function merge(fresh) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    const inUse = part.contains(document.activeElement) || part.contains(getSelection().anchorNode) && !getSelection().isCollapsed;
    if (!next || next.isEqualNode(part)) continue;
    if (inUse) document.getElementById("changed").hidden = false;
    else part.replaceWith(next);
  }
  for (const part of document.querySelectorAll("[data-stamp]")) {
    if (fresh.getElementById(part.id)?.dataset.stamp === part.dataset.stamp) continue;
    part.classList.add("stale");
    for (const controls of part.querySelectorAll(".decide")) controls.inert = true;
    document.getElementById("changed").hidden = false;
  }
}

async function poll() {
  if (!document.hidden) {
    try {
      const response = await ask(source || "/healthz");
      if (response.redirected) {
        warn("Your login has ended, so this page is no longer kept current. Reload it to log in.");
      } else {
        if (source) merge(new DOMParser().parseFromString(await response.text(), "text/html"));
        answeredAt = new Date();
        warn("");
      }
    } catch {
      const time = answeredAt.toISOString().slice(11, 19);
      warn(`The actuator does not answer. This page is as of ${time} UTC. Still trying.`);
    }
  }
  setTimeout(poll, every * 1000);
}

if (every) setTimeout(poll, every * 1000);

// Ask first, or a dead actuator would cost the person their page and what they typed into it.
let sending = false;
addEventListener("pageshow", () => (sending = false));
document.addEventListener("submit", async (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  if (sending) return;
  sending = true;
  try {
    await ask("/healthz");
    event.target.submit();
    setTimeout(() => (sending = false), 10000);
  } catch {
    sending = false;
    warn("The actuator does not answer, so nothing was sent. Try again when it is back.");
  }
});

document.addEventListener("click", ({ target }) => {
  const folder = target.parentElement?.dataset.nodes;
  if (folder && target.title) location.assign(folder + encodeURIComponent(target.title));
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});
