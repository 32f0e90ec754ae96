/** Finds text under `root`, folded or not. It marks matches with highlights, and never changes the page's text. */
class Finder {
  static MOST_HIGHLIGHTS = 1000;
  static MOST_MATCHES = 100000;

  constructor(root) {
    this.root = root;
    this.matches = [];
    this.position = -1;
  }

  /** Makes the next search read the text again. */
  forgetText() {
    this.nodes = null;
  }

  /** All the text as one string, so that a match can run across bold or code. */
  index() {
    const { SHOW_ELEMENT, SHOW_TEXT, FILTER_ACCEPT, FILTER_REJECT } = NodeFilter;
    const walker = document.createTreeWalker(this.root, SHOW_ELEMENT | SHOW_TEXT, (node) =>
      node.classList?.contains("aside") || node.hidden ? FILTER_REJECT : FILTER_ACCEPT,
    );
    Object.assign(this, { text: "", nodes: [], starts: [] });
    for (let node; (node = walker.nextNode()); ) {
      if (node.nodeType === Node.TEXT_NODE) {
        this.nodes.push(node);
        this.starts.push(this.text.length);
        this.text += node.data;
      } else if (!["A", "CODE", "EM", "S", "STRONG"].includes(node.tagName)) {
        this.text += "\n";
      }
    }
  }

  search(query) {
    this.matches = this.everyMatch = []; // `narrow` leaves the second as it is
    this.position = -1;
    if (!query.trim()) return;
    if (!this.nodes) this.index();
    const literal = query.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    for (const match of this.text.matchAll(new RegExp(literal.replace(/\s+/g, "\\s+"), "gi"))) {
      if (this.matches.push([match.index, match.index + match[0].length]) === Finder.MOST_MATCHES) break;
    }
  }

  /** Leaves only the matches whose element passes `test`, and returns how many it took away. */
  narrow(test) {
    const before = this.matches.length;
    this.matches = this.matches.filter((match) => test(this.element(match)));
    return before - this.matches.length;
  }

  /** Moves on by `step` matches, round the ends, and returns the range that it comes to. */
  move(step) {
    const count = this.matches.length;
    return this.moveTo(count ? (Math.max(this.position, step < 0 ? 0 : -1) + step + count) % count : -1);
  }

  moveTo(position) {
    this.position = position;
    const first = Math.max(0, this.position - Finder.MOST_HIGHLIGHTS / 2);
    const ranges = this.matches.slice(first, first + Finder.MOST_HIGHLIGHTS).map((match) => this.range(match));
    const current = ranges[this.position - first];
    CSS.highlights.set("match", new Highlight(...ranges));
    CSS.highlights.set("current-match", new Highlight(...(current ? [current] : [])));
    return current;
  }

  element([start]) {
    return this.nodes[this.nodeAt(start)].parentElement;
  }

  range([start, end]) {
    const [first, last] = [this.nodeAt(start), this.nodeAt(end - 1)];
    const range = new Range();
    range.setStart(this.nodes[first], start - this.starts[first]);
    range.setEnd(this.nodes[last], end - this.starts[last]);
    return range;
  }

  nodeAt(offset) {
    let [low, high] = [0, this.starts.length];
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (this.starts[middle] <= offset) low = middle;
      else high = middle;
    }
    return low;
  }
}
