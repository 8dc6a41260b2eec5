// The flame graph, with its root on top. Each frame is a button, and its name a text node.

const GAIN_COLOURS = ["#d9e0e7", "#fbc66b", "#ee6a47"];
const FRAME_HEIGHT = 20;
const FEWEST_FOLDED = 3; // Frames that each only call the next.

function showFlame(flame) {
  if (!flame) return;
  const { runTime } = flame;
  const frames = flame.frames.map((frame) => ({ ...frame, children: [] }));
  for (const frame of frames) (frame.parent = frames[frame.parent])?.children.push(frame);
  const [root] = frames;
  foldChains(root);
  const share = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(part < whole / 100 ? 2 : 1)}%`;
  let focus = root;

  function describe({ name, place, folded, time, critical, gain, bounds, ceiling }) {
    const range = bounds ? ` (${share(bounds[0], runTime)} to ${share(bounds[1], runTime)})` : "";
    const gains = [`10% off it saves ${share(gain, runTime)} of the run time${range}`, `all of it saves ${share(ceiling, runTime)}`];
    return [
      folded?.join(" › ") ?? (place ? `${name} in ${place}` : name),
      `${formatTime(time, 3)}, ${share(time, root.time)} of this graph and ${share(critical, runTime)} of the critical path`,
      gain === null ? "too small to be among those replayed" : gains.join(", and "),
    ].join("\n");
  }

  /** Each frame in view with its place, as shares of the width. Those above the focus fill it. */
  function layOut(size) {
    const boxes = [];
    for (let frame = focus.parent; frame; frame = frame.parent) boxes.unshift({ frame, left: 0, width: 1, isAbove: true });
    boxes.forEach((box, depth) => (box.depth = depth));
    const narrowest = 2 / byId("frames").clientWidth;
    const add = (frame, left, width, depth) => {
      boxes.push({ frame, left, width, depth });
      for (const child of [...frame.children].sort((a, b) => b[size] - a[size])) {
        const part = child[size] / focus[size];
        if (part >= narrowest) add(child, left, part, depth + 1);
        left += part;
      }
    };
    add(focus, 0, 1, boxes.length);
    return boxes;
  }

  function draw() {
    const boxes = layOut(byId("flame-width").value);
    const most = Math.max(...boxes.map(({ frame, isAbove }) => (isAbove ? 0 : frame.gain)), runTime / 1e4);
    const hadKeys = byId("frames").contains(document.activeElement);
    for (const frame of frames) frame.button = null;
    byId("frames").replaceChildren(...boxes.map((box) => (box.frame.button = button(box, most))));
    byId("frames").style.height = `${(Math.max(...boxes.map((box) => box.depth)) + 1) * FRAME_HEIGHT}px`;
    byId("flame-most").textContent = share(most, runTime);
    byId("flame-unpriced").hidden = boxes.every(({ frame }) => frame.gain !== null);
    byId("frame").textContent = focus === root ? "" : describe(focus);
    focus.button.tabIndex = 0;
    if (hadKeys) focus.button.focus({ preventScroll: true });
  }

  function button({ frame, left, width, depth, isAbove }, most) {
    const element = Object.assign(document.createElement("button"), { tabIndex: -1 });
    element.textContent = width * byId("frames").clientWidth > 24 ? frame.label : "";
    element.className = isAbove ? "above" : frame.gain === null ? "unpriced" : "";
    element.setAttribute("aria-label", describe(frame));
    Object.assign(element.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${depth * FRAME_HEIGHT}px` });
    if (!element.className) element.style.background = `rgb(${blend(GAIN_COLOURS, clamp(frame.gain / most, 0, 1))})`;
    element.onpointermove = element.onpointerdown = (event) => showTip(describe(frame), event);
    element.onclick = () => {
      focus = frame;
      draw();
    };
    element.onkeydown = (event) => {
      const drawn = (some) => some.map((each) => each.button).filter(Boolean).sort((a, b) => a.offsetLeft - b.offsetLeft);
      const siblings = drawn(frame.parent?.children ?? []);
      const moves = {
        ArrowUp: frame.parent?.button,
        ArrowDown: drawn(frame.children)[0],
        ArrowLeft: siblings[siblings.indexOf(element) - 1],
        ArrowRight: siblings[siblings.indexOf(element) + 1],
      };
      if (!Object.hasOwn(moves, event.key)) return;
      event.preventDefault();
      moves[event.key]?.focus();
    };
    element.onfocus = () => element.matches(":focus-visible") && (byId("frame").textContent = describe(frame));
    return element;
  }

  document.querySelector("#flame .scale i").style.background = `linear-gradient(to right, ${GAIN_COLOURS})`;
  byId("frames").onpointerleave = hideTipOfMouse;
  byId("flame-width").onchange = () => {
    focus = root;
    draw();
  };
  keepDrawn(byId("frames"), draw);
}

/** Start-up code and runtimes stack up wrappers. The last two of such a chain say the most. */
function foldChains(root) {
  const onlyCalls = ({ children, time }) => children.length === 1 && children[0].time === time;
  for (const pending = [...root.children]; pending.length; ) {
    const chain = [pending.pop()];
    while (onlyCalls(chain.at(-1))) chain.push(chain.at(-1).children[0]);
    pending.push(...chain.at(-1).children);
    const wrappers = chain.slice(0, Math.max(chain.findLastIndex((frame) => frame.kind !== "loop") - 1, 0));
    if (wrappers.length < FEWEST_FOLDED) continue;
    const [first, next] = [chain[0], chain[wrappers.length]];
    const folded = wrappers.map((frame) => frame.label);
    Object.assign(first, { folded, label: `${folded[0]} and ${folded.length - 1} more`, children: [next] });
    next.parent = first;
  }
}
