
// A long page guesses the size of what it has not drawn yet, so one jump seldom lands in the right place.

const STEADY_FRAMES = 6;
const MOST_FRAMES = 90;
let nextAim;

/** Whether the reader has scrolled since the page last did. */
let hasReaderMoved = true;

/** Where the page last scrolled itself to. The event for that comes later, and must not be taken for the reader's. */
let ownScrollY;

function noteScroll() {
  hasReaderMoved ||= !nextAim && scrollY !== ownScrollY;
}

/** Calls `aim` in each frame until the page holds still, or until the reader does something. */
function keepAiming(aim) {
  let [frames, steady, last] = [0, 0, ""];
  const again = () => {
    aim();
    ownScrollY = scrollY;
    const now = `${scrollY} ${document.documentElement.scrollHeight}`;
    [steady, last] = [now === last ? steady + 1 : 0, now];
    nextAim = steady < STEADY_FRAMES && ++frames < MOST_FRAMES ? requestAnimationFrame(again) : null;
  };
  stopAiming();
  hasReaderMoved = false;
  again();
}

function stopAiming() {
  cancelAnimationFrame(nextAim);
  nextAim = null;
}

function reveal(element, aim = () => element.scrollIntoView()) {
  for (let fold = element; (fold = fold.closest("details")); fold = fold.parentElement) fold.open = true;
  keepAiming(aim);
}

/** Returns the first of some elements, which lie one below another, that reaches below the height `y`. */
function firstBelow(elements, y) {
  let [low, high] = [0, elements.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (elements[middle].getBoundingClientRect().bottom > y) high = middle;
    else low = middle + 1;
  }
  return elements[low];
}

for (const type of ["wheel", "touchmove", "pointerdown"]) addEventListener(type, stopAiming, { passive: true });
addEventListener("keydown", ({ key }) => /^(Arrow|Page|Home$| $)/.test(key) && stopAiming());
addEventListener("scroll", noteScroll);
