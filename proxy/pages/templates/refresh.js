// Fetches the page again and swaps the parts that changed, leaving alone what the reader is using.
const PAUSE_MS = 2000;
const main = document.querySelector("main");
const status = document.getElementById("status");

function isInUse(part) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  return isSelected || part.querySelector("input:focus, select:focus, :focus-visible, :active");
}

function show(fresh) {
  for (const open of main.querySelectorAll("details[open]")) {
    fresh.getElementById(open.id)?.setAttribute("open", "");
  }
  const parts = [...fresh.querySelector("main").children];
  if (parts.length !== main.children.length) return main.replaceChildren(...parts);
  [...main.children].forEach((part, index) => {
    if (!part.isEqualNode(parts[index]) && !isInUse(part)) part.replaceWith(parts[index]);
  });
}

async function refresh() {
  try {
    if (document.hidden) return;
    // Not location.href, which fetch refuses if it holds a password.
    const address = location.origin + location.pathname + location.search;
    const reply = await fetch(address, { signal: AbortSignal.timeout(10000) });
    if (!reply.ok && reply.status !== 404) throw new Error(reply.statusText);
    show(new DOMParser().parseFromString(await reply.text(), "text/html"));
    status.textContent = "Live";
    status.className = "good";
  } catch {
    status.textContent = "Not updating; trying again";
    status.className = "bad";
  } finally {
    setTimeout(refresh, PAUSE_MS);
  }
}

setTimeout(refresh, PAUSE_MS);
