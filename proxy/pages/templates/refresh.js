// Fetches the page again and swaps the parts that changed, leaving alone what the reader is using.
const PAUSE_MS = 2000;
const main = document.querySelector("main");
const status = document.getElementById("status");
const stale = document.getElementById("stale");
let updatedAt = new Date();

function isInUse(part) {
  const selection = getSelection();
  const isEdited = [...part.querySelectorAll("input")].some((input) => input.value !== input.defaultValue);
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  return isSelected || isEdited || part.querySelector("input:focus, select:focus, :focus-visible, :active");
}

function swap(old, fresh) {
  const { scrollLeft } = old;
  old.replaceWith(fresh);
  fresh.scrollLeft = scrollLeft;
}

// Returns whether a change was held back.
function show(fresh) {
  for (const open of main.querySelectorAll("details[open]")) {
    fresh.getElementById(open.id)?.setAttribute("open", "");
  }
  const parts = [...fresh.querySelector("main").children];
  if (parts.length !== main.children.length) return main.replaceChildren(...parts);
  let isHeld = false;
  [...main.children].forEach((part, index) => {
    if (part.isEqualNode(parts[index])) return;
    if (isInUse(part)) isHeld = true;
    else swap(part, parts[index]);
  });
  return isHeld;
}

async function refresh() {
  try {
    if (document.hidden) return;
    // Not location.href, which fetch refuses if it holds a password.
    const address = location.origin + location.pathname + location.search;
    const reply = await fetch(address, { signal: AbortSignal.timeout(10000) });
    if (!reply.ok && reply.status !== 404) throw new Error(reply.statusText);
    const isHeld = show(new DOMParser().parseFromString(await reply.text(), "text/html"));
    status.textContent = isHeld ? "Paused while you use it" : "Live";
    status.className = isHeld ? "muted" : "good";
    updatedAt = new Date();
    stale.hidden = true;
  } catch {
    stale.textContent = `Stale: the proxy has not answered since ${updatedAt.toLocaleTimeString()}.`;
    stale.hidden = false;
    status.textContent = "Not updating; trying again";
    status.className = "bad";
  } finally {
    setTimeout(refresh, PAUSE_MS);
  }
}

setTimeout(refresh, PAUSE_MS);
