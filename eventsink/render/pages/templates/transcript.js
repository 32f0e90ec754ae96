
const byId = (id) => document.getElementById(id);
const [main, findBox, filterBox] = ["transcript", "find", "filter"].map(byId);
const all = (selector) => [...main.querySelectorAll(selector)];
const finder = new Finder(main);
const toolbar = document.querySelector(".toolbar");
const readingLine = () => toolbar.offsetHeight + 24;

/** These actions reach over the whole session. A page that holds only a part of it replaces them. */
const reach = {
  find,
  showMatch,
  countMatches,
  followLink,
  goToEnd,
  changeView: (change) => keepingPlace(change),
  stepTurns: (step) => stepThrough(shownTurns(), step),
  stepFailures: (step) => stepThrough(all(".failed").filter(isShown), step),
};

// Filter

const matching = (selector) => () => all(selector);
const FILTERS = {
  conversation: matching(".turn > .message > .parts > .said"),
  prompts: matching(".turn > .prompt"),
  calls: matching(".call"),
  failures: matching(".failed, .unanswered, .note.damage, .note.interrupt"),
  edits: matching(".edit"),
  thinking: matching(".thinking"),
  subagents: matching(".starter, .subagent"),
  matches: () => finder.matches.map((match) => finder.element(match).closest(".unit")).filter(Boolean),
  tool: () => all(".call").filter((call) => call.dataset.tool === filterBox.selectedOptions[0].dataset.tool),
};

const isShown = (element) => !main.classList.contains("filtered") || element.closest(".kept") !== null;

const isOnPage = (element) => isShown(element) || element.classList.contains("around-kept");
const shownTurns = () => all(main.classList.contains("filtered") ? ":scope > .around-kept" : ":scope > .turn");

function applyFilter() {
  for (const unit of all(".kept, .around-kept")) unit.classList.remove("kept", "around-kept");
  const kept = filterBox.value === "matches" && !findBox.value.trim() ? null : FILTERS[filterBox.value]?.();
  for (const unit of new Set(kept)) {
    unit.classList.add("kept");
    for (let outer = unit; (outer = outer.parentElement.closest(".unit")); ) {
      outer.classList.add("around-kept");
      if (outer.tagName === "DETAILS") outer.open = true;
    }
  }
  main.classList.toggle("filtered", Boolean(kept));
  filterBox.classList.toggle("filtering", Boolean(kept));
  byId("nothing").hidden = kept?.length !== 0;
}

/** What the reader was looking at when the filter changed. It is kept until they move, so that a change can be undone. */
let place;

function currentPlace() {
  const turn = firstBelow(shownTurns(), readingLine());
  if (!turn || main.getBoundingClientRect().top > readingLine()) return null;
  const parts = [...turn.querySelectorAll(":scope > .unit")].filter(isOnPage);
  const isAtStart = turn.getBoundingClientRect().top >= 0;
  const element = (!isAtStart && firstBelow(parts, readingLine())) || turn;
  return { element, top: element.getBoundingClientRect().top };
}

function nearestOnPage(element) {
  const follows = (each) => element.compareDocumentPosition(each) & Node.DOCUMENT_POSITION_FOLLOWING;
  const beside = [...element.closest(".turn").querySelectorAll(":scope > .unit")].filter(isOnPage);
  const candidates = beside.length ? beside : shownTurns();
  return candidates.find(follows) ?? candidates.at(-1);
}

function keepingPlace(change) {
  if (hasReaderMoved || !place) place = currentPlace();
  change();
  if (!place) return;
  const element = isOnPage(place.element) ? place.element : nearestOnPage(place.element);
  const top = element === place.element ? place.top : readingLine();
  keepAiming(() => element && scrollBy(0, element.getBoundingClientRect().top - top));
}

// Find

let searched = "";

/** Applies the find and the filter, and does not scroll. */
function refresh() {
  const [current] = (searched === findBox.value && finder.matches[finder.position]) || [];
  searched = findBox.value;
  finder.search(searched);
  applyFilter();
  const hidden = finder.narrow(isShown);
  byId("filtered-out").hidden = !hidden;
  byId("filtered-out").textContent = `The filter hides ${hidden.toLocaleString()} match${hidden === 1 ? "" : "es"}. Show all`;
  reach.countMatches(finder.moveTo(finder.matches.findIndex(([start]) => start === current)));
}

function countMatches(current) {
  const count = finder.matches.length;
  const total = count.toLocaleString() + (count === Finder.MOST_MATCHES ? "+" : "");
  const none = searched.trim() && (byId("filtered-out").hidden ? "No match" : "None shown");
  byId("found").value = current ? `${(finder.position + 1).toLocaleString()} of ${total}` : count ? `${total} found` : none;
}

function find() {
  if (!findBox.value.trim()) return keepingPlace(refresh);
  refresh();
  showMatch(1);
}

function showMatch(step) {
  const range = finder.move(step);
  reach.countMatches(range);
  if (!range) return;
  const element = range.startContainer.parentElement;
  goTo(element, () => {
    element.scrollIntoView({ block: "center" });
    // The match may lie deep in a long output that scrolls by itself.
    for (let box = element; box !== main; box = box.parentElement) {
      box.scrollTop += range.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 2;
    }
    scrollBy(0, range.getBoundingClientRect().top - innerHeight / 2);
  });
}

function clear() {
  findBox.value = "";
  filterBox.value = "all";
  refresh();
}

// Moving about

/** The turn that the page last went to. The last turns cannot reach the top of the screen, and are marked all the same. */
let aimedTurn;

function goTo(element, aim) {
  [place, aimedTurn] = [null, element.closest(".turn")];
  reveal(element, aim);
  markCurrentTurn();
}

function goToEnd() {
  place = aimedTurn = null;
  keepAiming(() => scrollTo(0, document.documentElement.scrollHeight));
}

/** A record that is not shown, such as a usage, leads to the nearest earlier one that is. */
function recordAtOrBefore(seq) {
  const number = (element) => Number(element.id.slice(1));
  const records = all("[id^=r]").sort((a, b) => number(a) - number(b));
  return records.findLast((each) => number(each) <= seq) ?? records[0];
}

function followLink(hash = location.hash) {
  const id = hash.slice(1);
  const target = byId(id) ?? (/^r\d+$/.test(id) ? recordAtOrBefore(Number(id.slice(1))) : null);
  if (!target || !main.contains(target)) return;
  if (target !== main && !isOnPage(target)) {
    filterBox.value = "all";
    refresh();
  }
  goTo(target);
}

/** Goes on from the one that has the focus if that is on the screen, and otherwise from the top of the screen. */
function stepThrough(elements, step) {
  const box = (element) => (element.closest("details:not([open])") ?? element).getBoundingClientRect();
  const focused = elements.findIndex((each) => each.contains(document.activeElement));
  let index = focused + step;
  if (focused < 0 || box(elements[focused]).bottom < 0 || box(elements[focused]).top > innerHeight) {
    const top = (element) => Math.max(box(element).top, element.closest(".turn").getBoundingClientRect().top);
    const next = elements.findIndex((each) => top(each) > readingLine());
    index = (next < 0 ? elements.length : next) - (step < 0 ? 1 : 0);
  }
  const target = elements[index];
  if (target) goToAndFocus(target);
  return target;
}

function goToAndFocus(target) {
  goTo(target);
  (target.querySelector(":scope > summary") ?? target).focus({ preventScroll: true });
}

function markCurrentTurn() {
  const turn = (!hasReaderMoved && !place && aimedTurn) || firstBelow(shownTurns(), readingLine());
  const list = document.querySelector("nav ol");
  const [marked, link] = ["[aria-current]", `[href="#${turn?.id.split(".")[0]}"]`].map((each) => list.querySelector(each));
  if (link === marked) return;
  marked?.removeAttribute("aria-current");
  link?.setAttribute("aria-current", "true");
  if (!link || list.matches(":hover")) return; // the list must not move under the pointer
  list.scrollTop += link.getBoundingClientRect().top - list.getBoundingClientRect().top - list.clientHeight / 2;
}

// Controls

function toggleFolds() {
  const open = byId("unfold").getAttribute("aria-pressed") !== "true";
  byId("unfold").setAttribute("aria-pressed", open);
  for (const fold of all("details")) fold.open = open;
}

const KEYS = new Map(
  Object.entries({
    "/": () => (findBox.focus(), findBox.select()),
    "?": () => byId("keys").togglePopover(),
    n: () => reach.showMatch(1),
    N: () => reach.showMatch(-1),
    j: () => reach.stepTurns(1),
    k: () => reach.stepTurns(-1),
    f: () => reach.stepFailures(1),
    F: () => reach.stepFailures(-1),
    u: toggleFolds,
    t: toggleTheme,
    End: () => reach.goToEnd(),
  }),
);

const scrollsByItself = (element) => main.contains(element) && getComputedStyle(element).overflowY === "auto";

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isBox = target === findBox || target === filterBox;
  if (!isBox && ((event.ctrlKey && key === "End") || (event.metaKey && key === "ArrowDown"))) {
    event.preventDefault();
    reach.goToEnd();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (key === "Escape" && !byId("keys").matches(":popover-open")) {
    reach.changeView(clear);
    if (isBox) target.blur();
  } else if (key === "Enter" && (target === findBox || target === main)) {
    if (typing === null) reach.showMatch(event.shiftKey ? -1 : 1);
    else findTyped();
    if (finder.matches.length) main.focus({ preventScroll: true }); // so that `n` is a key again, not a letter
  } else if (!isBox && KEYS.has(key) && !(key === "End" && scrollsByItself(target))) {
    event.preventDefault();
    KEYS.get(key)();
  }
});

// A link to the address that the page has already causes no `hashchange`.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (link.dataset.filter) {
    filterBox.value = link.dataset.filter;
    refresh();
  }
  reach.followLink(link.getAttribute("href"));
});

/** This timer runs while the box holds text that has not been found yet. `searched` cannot tell, as any refresh sets it. */
let typing = null;

function findTyped() {
  clearTimeout(typing);
  typing = null;
  reach.find();
}

findBox.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(findTyped, 200);
});
filterBox.addEventListener("change", () => reach.changeView(refresh));
byId("filtered-out").addEventListener("click", () => {
  filterBox.value = "all";
  reach.find();
});
byId("next").addEventListener("click", () => reach.showMatch(1));
byId("previous").addEventListener("click", () => reach.showMatch(-1));
byId("unfold").addEventListener("click", toggleFolds);
byId("theme").addEventListener("click", toggleTheme);
addEventListener("hashchange", () => reach.followLink());
addEventListener("scroll", markCurrentTurn);

// Turns may be added or replaced while the page is open.
new MutationObserver(() => {
  finder.forgetText();
  refresh();
}).observe(main, { childList: true });

toolbar.hidden = false;
byId("outline").open = !matchMedia("(max-width: 56rem)").matches;
followLink();
