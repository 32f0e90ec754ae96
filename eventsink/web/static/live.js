"use strict";

/**
 * Keeps the page current. After each change to the store, it calls `live.update`, never twice at once.
 * By default that asks for the page again and replaces each `data-live` element. A screen may set its own.
 */
const live = { update: replaceLiveParts };

const RETRY_MS = 1000;
const AGEING_MS = 60000; // a session can stop running without writing anything

function showNotice(text) {
  const notice = document.getElementById("site-notice");
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
}

/** Returns the document at an address. It throws the server's own explanation if there is none to show. */
async function fetchDocument(address) {
  const response = await fetch(address);
  const fetched = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.status === 200) return fetched;
  const words = fetched.querySelector("#problem .notice, #working h1")?.textContent ?? response.statusText;
  throw Object.assign(new Error(words), { status: response.status });
}

/** Replaces an element unless it is as it was. The focus, open folds and scrolled boxes stay as the reader left them. */
function replacePart(old, fresh) {
  const html = fresh.outerHTML;
  if (html === (old.drawnAs ?? old.outerHTML)) return;
  const focused = old.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const [before, after] = [old, fresh].map((part) => part.querySelectorAll("details, .scrolls"));
  const kept = [...before].map(({ open, scrollLeft }) => ({ open, scrollLeft }));
  old.replaceWith(Object.assign(fresh, { drawnAs: html }));
  if (before.length === after.length) after.forEach((each, index) => Object.assign(each, kept[index]));
  if (focused) fresh.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

async function replaceLiveParts() {
  const parts = document.querySelectorAll("[data-live]");
  if (!parts.length) return;
  const fetched = await fetchDocument(location.href);
  for (const part of parts) {
    const fresh = fetched.getElementById(part.id);
    if (fresh) replacePart(part, fresh);
    else location.reload();
  }
}

{
  let [isDue, isUpdating, notice] = [false, false, document.getElementById("site-notice").textContent];
  const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

  async function update() {
    isDue = true;
    if (isUpdating || document.hidden) return;
    isUpdating = true;
    while (isDue && !document.hidden) {
      const began = performance.now();
      isDue = false;
      try {
        await live.update();
        showNotice(notice);
        await pause(Math.max(100, 2 * (performance.now() - began))); // one page never takes most of the server's time
      } catch (error) {
        if (error.status) showNotice(error.message);
        isDue ||= [202, 503].includes(error.status);
        await pause(RETRY_MS);
      }
    }
    isUpdating = false;
  }

  function connect(since) {
    const { session } = document.documentElement.dataset;
    const origin = location.origin.replace("http", "ws");
    const socket = new WebSocket(`${origin}/live?since=${since}${session ? `&session=${session}` : ""}`);
    socket.onopen = () => (document.documentElement.dataset.connected = "");
    socket.onmessage = ({ data }) => {
      showNotice((notice = JSON.parse(data).notice));
      update();
    };
    socket.onclose = async () => {
      delete document.documentElement.dataset.connected;
      await pause(RETRY_MS);
      const status = await fetch("/live").then((response) => response.status, () => null);
      if (status === 401) showNotice("The server has been started again. Open the new address that it printed.");
      else if (!status) showNotice("The server does not answer, so this page is no longer current. Is eventsink serve running?");
      connect("");
    };
  }

  const { changes } = document.documentElement.dataset;
  if (changes) connect(changes);
  document.addEventListener("visibilitychange", () => isDue && update());
  setInterval(() => document.querySelector("[data-ages]") && update(), AGEING_MS);
}
