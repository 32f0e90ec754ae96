"use strict";

// This gives the transcript's find, filters and keys the whole session, and keeps the page current.

let [findScan, failureScan] = [null, null];
const onPage = { ...reach };

/** Makes an action that waits for the changes before it, and then fills the screen. */
const action = (task) => (...given) => inOrder(() => task(...given)).then(fillSoon, () => {});

let isFillDue = false;

function fillSoon() {
  if (isFillDue) return;
  isFillDue = true;
  inOrder(async () => {
    isFillDue = false;
    if (!main.isConnected) return;
    const before = loaded().map(keyOf).join();
    await fill();
    if (loaded().map(keyOf).join() !== before) fillSoon(); // behind whatever the reader has asked for meanwhile
    await keepOutlineNear();
  }).catch(() => {});
}

const currentSection = () => (!hasReaderMoved && aimedTurn?.isConnected && aimedTurn) || firstBelow(shownTurns(), readingLine());
const currentKey = () => (currentSection() ? keyOf(currentSection()) : "0");

function placeOutline(page) {
  const { scrollTop } = byId("turn-list");
  replacePart(byId("turn-list"), page.getElementById("turn-list"));
  byId("turn-list").scrollTop = scrollTop;
  markCurrentTurn();
}

async function keepOutlineNear() {
  const turn = parseInt(currentKey());
  if (turn && !document.querySelector(`nav a[href="#turn-${turn}"]:not(.range)`)) placeOutline(await fetchParts({ outline: turn }));
}

// Find and filters

function scanFor(old, parameters, onStep) {
  if (JSON.stringify(old?.parameters ?? null) === JSON.stringify(parameters)) return old;
  if (old) old.isStopped = true;
  return parameters && new Scan(parameters, onStep);
}

/** Starts the scans that the find box and the filter ask for, and puts both in the address. */
function startScans() {
  const [query, show, { tool }] = [findBox.value.trim(), filterBox.value, filterBox.selectedOptions[0].dataset];
  const [isByMatches, before] = [filterScan === findScan, filterScan];
  findScan = scanFor(findScan, query ? { find: query } : null, () => (reach.countMatches(), fillSoon()));
  const wanted = ["all", "matches"].includes(show) ? null : tool === undefined ? { show } : { tool };
  filterScan = scanFor(isByMatches ? null : filterScan, wanted, fillSoon) ?? (show === "matches" ? findScan : null);
  const address = new URL(location.href);
  for (const [name, value] of Object.entries({ find: query, show: show === "all" ? "" : show, tool })) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  history.replaceState(history.state, "", address);
  return filterScan !== before;
}

async function changeView(change) {
  const [key, held] = [currentKey(), currentPlace()];
  keepingPlace(change);
  if (!startScans()) return;
  await filterScan?.until((each) => rank(each) >= rank(key));
  await jumpTo(held ? key : "0");
  const target = held && (byId(held.element.id) ?? shownTurns().find((each) => rank(keyOf(each)) >= rank(key)));
  if (held && !held.element.isConnected) place = target && isOnPage(target) ? { element: target, top: readingLine() } : null;
  keepingPlace(refresh);
}

reach.countMatches = () => {
  if (!findScan) return void (byId("found").value = "");
  const sum = (keys) => keys.reduce((total, key) => total + findScan.counts.get(key), 0);
  const [keys, match] = [findScan.keys, currentMatch()];
  const total = sum(keys).toLocaleString();
  const number = match && sum(keys.filter((key) => rank(key) < rank(match.key))) + match.index + 1;
  const words = match && keys.includes(match.key) ? `${number.toLocaleString()} of ${total}` : `${total} found`;
  const share = Math.floor((100 * parseInt(findScan.next)) / (parseInt(everyKey.at(-1)) + 1));
  byId("found").value = !findScan.isDone ? `${words}… ${share}%` : keys.length ? words : "No match";
};

/** Goes to the next match that is loaded, or else loads the next section that has one, round the ends. */
async function stepMatches(step) {
  if (!findScan) return;
  const isLoaded = finder.position < 0 ? step > 0 && finder.matches.length : finder.matches[finder.position + step];
  if (isLoaded) return showMatch(step);
  const side = step > 0 ? 1 : 0;
  await findScan.until((key) => unloadedKeys([key])[side].length && step > 0);
  const keys = findScan.keys.filter((key) => !filterScan || filterScan.counts.get(key));
  const inTurn = (list) => (step > 0 ? list : list.toReversed());
  for (const key of new Set([...inTurn(unloadedKeys(keys)[side]), ...inTurn(keys)])) {
    await jumpTo(key);
    const match = inTurn(matchesIn(key)).find((each) => finder.matches.includes(each));
    if (!match) continue; // the filter hides this section's matches
    finder.position = finder.matches.indexOf(match);
    return showMatch(0);
  }
}

async function findAnywhere() {
  await changeView(refresh);
  if (!findScan) return;
  finder.moveTo(-1);
  await stepMatches(1);
  if (finder.position >= 0 && isEnterPending) main.focus({ preventScroll: true });
  isEnterPending = false;
}

/** After Enter, the focus leaves the box once there is a match, so that `n` is a key again. */
let isEnterPending = false;
findBox.addEventListener("keydown", ({ key }) => (isEnterPending = key === "Enter"));

// Moving about

/** Steps among what is loaded, or else loads the nearest of `keys` beyond it and goes to what `selector` picks there. */
async function stepBeyond(keys, step, selector) {
  const key = step > 0 ? unloadedKeys(keys)[1][0] : unloadedKeys(keys)[0].at(-1);
  if (!key) return;
  await jumpTo(key);
  const target = all(selector).filter((each) => keyOf(each) === key && isOnPage(each)).at(step > 0 ? 0 : -1);
  if (target) goToAndFocus(target);
}

async function stepFailures(step) {
  if (onPage.stepFailures(step)) return;
  await (failureScan ??= new Scan({ show: "failed" })).done;
  await stepBeyond(failureScan.keys.filter((key) => !filterScan || filterScan.counts.get(key)), step, ".failed");
}

function goToAndMark(id) {
  const target = byId(id);
  main.querySelector(".marked")?.classList.remove("marked");
  if (!target) return;
  if (!target.matches(".turn")) target.classList.add("marked");
  for (const call of target.querySelectorAll(".marked > .parts > details")) call.open = true;
  followLink(`#${id}`);
}

async function followAnyLink(hash = location.hash) {
  if (hash === "#first-failure") {
    await changeView(refresh);
    await jumpTo("0");
    return goTo(all(".failed")[0] ?? main);
  }
  const [, kind, number] = hash.match(/^#(turn-|r)(\d{1,15})$/) ?? [];
  if (!kind) return hash ? followLink(hash) : goToStart();
  let { key, target } = { key: number, target: hash.slice(1) };
  if (byId(target)) key = keyOf(byId(target));
  else if (kind === "r") ({ key, target } = positionIn(await fetchParts({ at: number })));
  if (filterScan && !(byId(target) && isOnPage(byId(target))) && (kind === "r" || !filterScan.counts.get(key))) {
    filterBox.value = "all";
    await changeView(refresh);
  }
  if (!byId(target)) await jumpTo(key);
  goToAndMark(target);
}

async function goToStart() {
  await jumpTo("0");
  place = aimedTurn = null;
  keepAiming(() => scrollTo(0, 0));
}

async function goToLast() {
  await filterScan?.done;
  await loadSections(shownKeys().slice(-SECTIONS_AT_ONCE));
  goToEnd();
}

Object.assign(reach, {
  find: action(findAnywhere),
  showMatch: action(stepMatches),
  followLink: action(followAnyLink),
  goToEnd: action(goToLast),
  changeView: action(changeView),
  stepTurns: action((step) => onPage.stepTurns(step) ?? stepBeyond(shownKeys(), step, ".turn")),
  stepFailures: action(stepFailures),
});
KEYS.set("Home", action(goToStart));
byId("to-start").addEventListener("click", KEYS.get("Home"));
byId("to-end").addEventListener("click", reach.goToEnd);

// Staying current

const isAtEnd = () => byId("later").hidden && scrollY + innerHeight >= document.documentElement.scrollHeight - 40;

function placeTools(page) {
  const [old, fresh] = [filterBox, page.getElementById("filter")].map((box) => box.querySelector("optgroup"));
  if (old?.outerHTML === fresh?.outerHTML || document.activeElement === filterBox) return;
  const { tool } = filterBox.selectedOptions[0].dataset;
  old?.remove();
  if (fresh) filterBox.append(fresh);
  if (tool !== undefined) ([...filterBox.options].find((each) => each.dataset.tool === tool) ?? filterBox[0]).selected = true;
}

async function updateSections() {
  const keys = loaded().map(keyOf);
  const { edition, since } = drawn;
  const page = await fetchParts({ keys: keys.join(" "), edition, since });
  if (!main.isConnected) return location.reload(); // the id of a deleted session is in use again
  const isFollowing = isAtEnd();
  drawn = positionIn(page);
  everyKey = keysOfSession();
  holdingStill(() => placeSections(keys.filter((key) => everyKey.includes(key)), page));
  for (const scan of new Set([findScan, filterScan, failureScan])) scan?.update();
  if (!isFollowing) return;
  await filterScan?.done;
  const added = unloadedKeys()[1];
  if (added.length > SECTIONS_AT_ONCE) return goToLast();
  const near = loaded().filter((each) => each.getBoundingClientRect().bottom > -DROP_BEYOND);
  await loadSections([...near.map(keyOf), ...added].slice(-MOST_SECTIONS));
  goToEnd();
}

/** This comes after the sections, since the totals of a very long turn take a while. */
async function updateOverview() {
  const page = await fetchParts({ overview: 1, outline: parseInt(currentKey()) });
  const isFollowing = isAtEnd();
  holdingStill(() => {
    for (const id of ["summary", "colophon"]) replacePart(byId(id), page.getElementById(id));
    placeTools(page);
    placeOutline(page);
  });
  document.title = `${byId("summary").querySelector("h1").textContent} · eventsink`;
  if (isFollowing) goToEnd();
}

/** Nothing of a deleted session stays on the screen. */
function showDeletion(error) {
  const notice = Object.assign(document.createElement("p"), { id: "gone", className: "notice bad", textContent: error.message });
  content.replaceChildren(notice);
  toolbar.hidden = true;
  document.title = "Deleted · eventsink";
  removeEventListener("scroll", markCurrentTurn);
}

live.update = async () => {
  try {
    await inOrder(updateSections);
    fillSoon();
    if (main.isConnected) await updateOverview();
  } catch (error) {
    if (error.status !== 404) throw error;
    showDeletion(error);
  }
};

async function showChildren() {
  const page = await patiently(() => fetchDocument(content.dataset.children));
  if (main.isConnected) holdingStill(() => replacePart(byId("children"), page.getElementById("children")));
}

// Back returns to the same place, which the browser cannot find in a page that loads as it goes.
let saving;
history.scrollRestoration = "manual";
addEventListener("scroll", () => {
  fillSoon();
  clearTimeout(saving);
  saving = setTimeout(() => {
    const section = main.isConnected && currentPlace()?.element.closest(".turn");
    history.replaceState(section ? { key: keyOf(section), top: section.getBoundingClientRect().top } : null, "");
  }, 150);
});

action(async () => {
  const [asked, left] = [new URLSearchParams(location.search), history.state];
  const option = [...filterBox.options].find((each) => each.value === asked.get("show") && each.dataset.tool == asked.get("tool"));
  (option ?? filterBox[0]).selected = true;
  findBox.value ||= asked.get("find") ?? ""; // the reader may have typed before this script arrived
  showEdges();
  if (option || findBox.value) await changeView(refresh);
  if (left) {
    await jumpTo(left.key);
    const section = byId(`turn-${left.key}`);
    if (section) goTo(section, () => scrollBy(0, section.getBoundingClientRect().top - left.top));
  } else if (drawn.target && ["", `#r${asked.get("at")}`].includes(location.hash)) await followAnyLink(`#${drawn.target}`);
  else if (location.hash) await followAnyLink();
  else if (findScan) await stepMatches(1);
})();
showChildren().catch(report);
document.addEventListener("visibilitychange", () => document.hidden || showChildren().catch(report));
