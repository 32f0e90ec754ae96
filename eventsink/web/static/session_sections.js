"use strict";

// The page holds a run of sections around the reader. A section is a turn, or a part of a long one.

const SECTIONS_AT_ONCE = 4;
const MOST_SECTIONS = 150;
const [LOAD_WITHIN, DROP_BEYOND] = [1500, 6000]; // pixels from the screen

const content = byId("content");
const positionIn = (page) => JSON.parse(page.getElementById("content").dataset.position);
const loaded = () => all(":scope > .turn");
const keyOf = (element) => element.closest(".turn").id.slice("turn-".length);
const rank = (key) => parseInt(key) + (key.split(".")[1] ?? 0) / 1e7;

/** What the page has drawn: the log's edition, its last record, and how many turns and sections it has. */
let drawn = positionIn(document);
let everyKey = keysOfSession();

function keysOfSession() {
  const { turns, sections } = drawn;
  const keys = [];
  for (let turn = 0; turn < turns; turn++) {
    for (let part = 0; part < (sections[turn] ?? 1); part++) keys.push(part ? `${turn}.${part}` : `${turn}`);
  }
  return keys;
}

function addressOf(name, parameters) {
  const address = new URL(content.dataset[name], location.href);
  for (const [key, value] of Object.entries(parameters)) address.searchParams.set(key, value);
  return address;
}

/** Asks again while the server is still reading the session. */
async function patiently(ask) {
  for (;;) {
    try {
      return await ask();
    } catch (error) {
      if (error.status !== 202) throw error;
    }
  }
}

const fetchParts = (parameters) => patiently(() => fetchDocument(addressOf("sessionParts", parameters)));

let lastTask = Promise.resolve();

/** Runs the changes to the page one after another. */
function inOrder(task) {
  const result = lastTask.then(task);
  lastTask = result.catch(report);
  return result;
}

function report(error) {
  if (error.status) showNotice(error.message);
  else reportError(error); // live.js tells the reader if the server has gone
}

/** A scan finds the sections that hold a text, or that a filter keeps, in steps that each take the server a moment. */
class Scan {
  counts = new Map();
  isDone = false;
  next = "0";

  constructor(parameters, onStep = () => {}) {
    Object.assign(this, { parameters, onStep });
    this.update();
  }

  get keys() {
    return everyKey.filter((key) => this.counts.get(key));
  }

  /** Scans the turns that have changed since the last time. */
  update() {
    if (this.isDue) return;
    this.isDue = true;
    this.done = Promise.resolve(this.done).then(() => this.run().catch(report));
  }

  async run() {
    const { edition, since } = drawn;
    this.isDue = false;
    for (this.next = "0"; this.next && !this.isStopped; ) {
      const address = addressOf("sessionScan", { ...this.parameters, ...this.scanned, from: this.next });
      const response = await fetch(address);
      if (response.status === 202) continue;
      if (!response.ok) return void (await fetchDocument(address)); // which throws the server's explanation
      const { counts, next } = await response.json();
      for (const [key, count] of Object.entries(counts)) this.counts.set(key, count);
      this.next = next;
      this.isDone ||= !next;
      if (!this.isStopped) this.onStep();
    }
    this.scanned = { edition, since };
  }

  /** Waits until a section that passes `test` has been found, or until all have been scanned. */
  async until(test) {
    let isOver = false;
    this.done.finally(() => (isOver = true));
    while (!isOver && !(this.keys.some(test) && !this.isDone)) await new Promise((resolve) => setTimeout(resolve, 15));
  }
}

/** Puts `wanted` in place of `present`. An element that is in both is not moved, since it would lose its state. */
function arrange(present, wanted, insertFirst) {
  for (const each of present) if (!wanted.includes(each)) each.remove();
  for (const [index, each] of wanted.entries()) {
    if (present.includes(each)) continue;
    if (index) wanted[index - 1].after(each);
    else insertFirst(each);
  }
}

function remember(section) {
  for (const child of section.children) child.drawnAs = child.outerHTML;
}

function foldsOf(section) {
  const seen = new Map();
  return new Map(
    [...section.querySelectorAll("details")].map((fold) => {
      const owner = fold.closest("article, .note, .turn").id;
      seen.set(owner, (seen.get(owner) ?? 0) + 1);
      return [`${owner} ${seen.get(owner)}`, fold];
    }),
  );
}

/** Replaces only the messages that have changed. The folds that the reader opened stay open. */
function patch(section, fresh) {
  const before = foldsOf(section);
  for (const [name, fold] of foldsOf(fresh)) fold.open ||= before.get(name)?.open ?? false;
  const unchanged = new Map([...section.children].map((child) => [child.drawnAs, child]));
  const wanted = [...fresh.children].map((child) => unchanged.get(child.drawnAs) ?? child);
  arrange([...section.children], wanted, (first) => section.prepend(first));
  return section;
}

/** Makes a change without moving what the reader is looking at, or the match that they are on. */
function holdingStill(change) {
  noteScroll();
  const held = currentPlace();
  const match = currentMatch();
  const marked = main.querySelector(".marked")?.id;
  change();
  finder.forgetText();
  refresh();
  if (match) reach.countMatches(selectMatch(match));
  byId(marked)?.classList.add("marked");
  const element = held && (held.element.isConnected ? held.element : byId(held.element.id));
  if (element && isOnPage(element)) scrollBy(0, element.getBoundingClientRect().top - held.top);
  ownScrollY = scrollY;
}

const matchesIn = (key) => finder.everyMatch?.filter((match) => keyOf(finder.element(match)) === key) ?? [];

/** Returns the key of the current match's section, and which of that section's matches it is. */
function currentMatch() {
  const match = finder.matches[finder.position];
  const element = match && finder.nodes && finder.element(match);
  return element?.isConnected ? { key: keyOf(element), index: matchesIn(keyOf(element)).indexOf(match) } : null;
}

const selectMatch = ({ key, index }) => finder.moveTo(finder.matches.indexOf(matchesIn(key)[index]));

/** Makes `keys` the page's sections. Those in `page` are new or have changed. */
function placeSections(keys, page) {
  const wanted = keys.map((key) => {
    const [old, fresh] = [byId(`turn-${key}`), page?.getElementById(`turn-${key}`)];
    if (!fresh) return old;
    remember(fresh);
    if (byId("unfold").getAttribute("aria-pressed") === "true" && !old) foldsOf(fresh).forEach((fold) => (fold.open = true));
    return old ? patch(old, fresh) : fresh;
  });
  arrange(loaded(), wanted.filter(Boolean), (first) => byId("earlier").after(first));
  showEdges();
}

async function loadSections(keys) {
  const missing = keys.filter((key) => !byId(`turn-${key}`));
  const page = missing.length ? await fetchParts({ keys: missing.join(" ") }) : null;
  holdingStill(() => placeSections(keys, page));
}

/** The scan whose sections are shown, if a filter is on. */
let filterScan = null;
const shownKeys = () => filterScan?.keys ?? everyKey;

/** Returns the keys that are to be shown before and after those that are loaded. */
function unloadedKeys(keys = shownKeys()) {
  const ranks = loaded().map((each) => rank(keyOf(each)));
  if (!ranks.length) return [[], keys];
  return [keys.filter((key) => rank(key) < ranks[0]), keys.filter((key) => rank(key) > ranks.at(-1))];
}

function showEdges() {
  const [before, after] = unloadedKeys();
  byId("earlier").hidden = !before.length;
  byId("later").hidden = !after.length && (filterScan?.isDone ?? true);
  byId("empty").hidden = everyKey.length > 0;
}

/** Shows the sections around one. */
function jumpTo(key, keys = shownKeys()) {
  const found = keys.findIndex((each) => rank(each) >= rank(key));
  const index = found < 0 ? keys.length - 1 : found;
  return loadSections(keys.slice(Math.max(index - 1, 0), index + SECTIONS_AT_ONCE));
}

/** Loads more sections if an edge is near the screen, and drops those that are far from it. */
async function fill() {
  showEdges();
  const [before, after] = unloadedKeys();
  const { top, bottom } = main.getBoundingClientRect();
  const keysWhere = (test) => loaded().filter((each) => test(each.getBoundingClientRect())).map(keyOf);
  if (before.length && top > readingLine() && hasReaderMoved) {
    await jumpTo("0"); // the reader has dragged the page up to the overview
  } else if (after.length && bottom < innerHeight + LOAD_WITHIN) {
    const kept = keysWhere((box) => !box.height || box.bottom > -DROP_BEYOND);
    await loadSections([...kept, ...after.slice(0, SECTIONS_AT_ONCE)].slice(-MOST_SECTIONS));
  } else if (before.length && top > -LOAD_WITHIN) {
    const kept = keysWhere((box) => box.top < innerHeight + DROP_BEYOND);
    await loadSections([...before.slice(-SECTIONS_AT_ONCE), ...kept].slice(0, MOST_SECTIONS));
  }
}

loaded().forEach(remember);
