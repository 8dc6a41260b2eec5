// Small helpers. The scripts are joined into one module, in the order that __init__.py gives.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const cssValue = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();

/** The length in nanoseconds, and the name, of the unit that suits `ns`. */
function timeUnit(ns) {
  const units = [[1e9, "s"], [1e6, "ms"], [1e3, "us"]];
  return units.find(([length]) => Math.abs(ns) >= length) ?? [1, "ns"];
}

function formatTime(ns, digits = 4) {
  const [length, name] = timeUnit(ns);
  return `${Number((ns / length).toPrecision(digits))} ${name}`;
}

/** The last index from `low` and before `high` whose value is at most `value`, or else `low`. */
function lastAtMost(rising, value, low = 0, high = rising.length) {
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (rising[middle] <= value) low = middle;
    else high = middle;
  }
  return low;
}

/** The smallest of 1, 2 and 5 times a power of ten that is at least `least`. */
function roundStep(least) {
  const decade = 10 ** Math.floor(Math.log10(least));
  return decade * [1, 2, 5, 10].find((multiple) => multiple * decade >= least);
}

const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

/** Red, green and blue at `share` of the way through three colours. */
function blend([low, middle, high], share) {
  const [from, to] = (share < 0.5 ? [low, middle] : [middle, high]).map(channels);
  return from.map((level, at) => Math.round(level + (share < 0.5 ? 2 * share : 2 * share - 1) * (to[at] - level)));
}

/** Calls `draw` now, and whenever the element's width or the colour scheme changes. */
function keepDrawn(element, draw) {
  let width = element.clientWidth;
  new ResizeObserver(() => {
    if (width === element.clientWidth) return;
    width = element.clientWidth;
    requestAnimationFrame(draw);
  }).observe(element);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  draw();
}
