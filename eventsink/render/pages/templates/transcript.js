
const byId = (id) => document.getElementById(id);
const [main, findBox, filterBox] = ["transcript", "find", "filter"].map(byId);
const all = (selector) => [...main.querySelectorAll(selector)];
const finder = new Finder(main);
const TOOLBAR_HEIGHT = 70;

// Filter

const matching = (selector) => () => all(selector);
const FILTERS = {
  conversation: matching(".turn > .message > .parts > .said"),
  prompts: matching(".turn > .prompt"),
  calls: matching(".call"),
  failures: matching(".failed, .note.damage, .note.interrupt"),
  edits: matching(".edit"),
  thinking: matching(".thinking"),
  subagents: matching(".subagent"),
  matches: () => finder.matches.map((match) => finder.element(match).closest(".unit")).filter(Boolean),
  tool: () => all(".call").filter((call) => call.dataset.tool === filterBox.selectedOptions[0].dataset.tool),
};

const isShown = (element) => !main.classList.contains("filtered") || element.closest(".kept") !== null;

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

// Find

let searched = "";

function refresh() {
  searched = findBox.value;
  finder.search(searched);
  applyFilter();
  finder.narrow(isShown);
  showMatch(1);
}

function showMatch(step) {
  const range = finder.move(step);
  const count = finder.matches.length;
  const total = count.toLocaleString() + (count === Finder.MOST_MATCHES ? "+" : "");
  byId("found").value = range ? `${(finder.position + 1).toLocaleString()} of ${total}` : searched && "No match";
  if (!range) return;
  const element = range.startContainer.parentElement;
  reveal(element, () => {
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

let nextAim;

/** A long page guesses the size of what it has not drawn yet, so this aims again over the next few frames. */
function reveal(element, aim = () => element.scrollIntoView()) {
  for (let fold = element; (fold = fold.closest("details")); fold = fold.parentElement) fold.open = true;
  const aimFor = (frames) => {
    aim();
    if (frames) nextAim = requestAnimationFrame(() => aimFor(frames - 1));
  };
  cancelAnimationFrame(nextAim);
  aimFor(main.classList.contains("long") ? 6 : 0);
}

/** A record that is not shown, such as a usage, leads to the nearest earlier one that is. */
function recordAtOrBefore(seq) {
  const number = (element) => Number(element.id.slice(1));
  const records = all("[id^=r]").sort((a, b) => number(a) - number(b));
  return records.findLast((each) => number(each) <= seq) ?? records[0];
}

function followLink() {
  const id = location.hash.slice(1);
  const target = byId(id) ?? (/^r\d+$/.test(id) ? recordAtOrBefore(Number(id.slice(1))) : null);
  if (!target || !main.contains(target)) return;
  if (!isShown(target) && !target.classList.contains("around-kept")) clear();
  reveal(target);
}

/** Goes on from the one that has the focus if that is on the screen, and otherwise from the top of the screen. */
function stepThrough(elements, step) {
  const box = (element) => (element.closest("details:not([open])") ?? element).getBoundingClientRect();
  const focused = elements.findIndex((each) => each.contains(document.activeElement));
  let index = focused + step;
  if (focused < 0 || box(elements[focused]).bottom < 0 || box(elements[focused]).top > innerHeight) {
    const top = (element) => Math.max(box(element).top, element.closest(".turn").getBoundingClientRect().top);
    const next = elements.findIndex((each) => top(each) > TOOLBAR_HEIGHT);
    index = (next < 0 ? elements.length : next) - (step < 0 ? 1 : 0);
  }
  const target = elements[index];
  if (!target) return;
  reveal(target);
  (target.querySelector(":scope > summary") ?? target).focus({ preventScroll: true });
}

const stepTurns = (step) => stepThrough(all(main.classList.contains("filtered") ? ".turn.around-kept" : ".turn"), step);
const stepFailures = (step) => stepThrough(all(".failed").filter(isShown), step);

const turnsInView = new Set();

/** The entries give only what has changed, so a turn that stays in view while the next one leaves is not among them. */
function markCurrentTurn(entries) {
  for (const { target, isIntersecting } of entries) turnsInView[isIntersecting ? "add" : "delete"](target);
  const turn = [...turnsInView].at(-1);
  if (!turn) return;
  const list = document.querySelector("nav ol");
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const link = list.querySelector(`[href="#${turn.id}"]`);
  link.setAttribute("aria-current", "true");
  list.scrollTop += link.getBoundingClientRect().top - list.getBoundingClientRect().top - list.clientHeight / 2;
}

// Controls

function toggleFolds() {
  const open = byId("unfold").getAttribute("aria-pressed") !== "true";
  byId("unfold").setAttribute("aria-pressed", open);
  for (const fold of all("details")) fold.open = open;
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

const KEYS = new Map(
  Object.entries({
    "/": () => (findBox.focus(), findBox.select()),
    "?": () => byId("keys").togglePopover(),
    n: () => showMatch(1),
    N: () => showMatch(-1),
    j: () => stepTurns(1),
    k: () => stepTurns(-1),
    f: () => stepFailures(1),
    F: () => stepFailures(-1),
    u: toggleFolds,
    t: toggleTheme,
  }),
);

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.key === "Escape" && !byId("keys").matches(":popover-open")) {
    clear();
    findBox.blur();
  } else if (event.target === findBox) {
    if (event.key !== "Enter") return;
    if (findBox.value === searched) showMatch(event.shiftKey ? -1 : 1);
    else refresh();
  } else if (event.target !== filterBox && KEYS.has(event.key)) {
    event.preventDefault();
    KEYS.get(event.key)();
  }
});

let typing;
findBox.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => findBox.value !== searched && refresh(), 200);
});
filterBox.addEventListener("change", refresh);
byId("next").addEventListener("click", () => showMatch(1));
byId("previous").addEventListener("click", () => showMatch(-1));
byId("unfold").addEventListener("click", toggleFolds);
byId("theme").addEventListener("click", toggleTheme);
addEventListener("hashchange", followLink);

const turnWatcher = new IntersectionObserver(markCurrentTurn, { rootMargin: "-12% 0px -87% 0px" });
for (const turn of all(".turn")) turnWatcher.observe(turn);
document.querySelector(".toolbar").hidden = false;
byId("outline").open = !matchMedia("(max-width: 56rem)").matches;
followLink();
