// The two forms of a timeline that timeline.py writes. Each can list the spans of a row between
// two times, by calling visit(state, start, end, weight, name), and describe one moment.

const STATES = ["computation", "delay", "waiting", "communication"];

/** Every operation. Span i is in state i % 4, and starts where the one before it ends. */
class Steps {
  constructor({ first, lengths, work, call, names }) {
    Object.assign(this, { lengths, work, call, names });
    this.first = first.map((step) => step * STATES.length);
    this.starts = new Float64Array(lengths.length);
    for (let row = 0; row + 1 < first.length; row++) {
      for (let span = this.first[row] + 1; span < this.first[row + 1]; span++) {
        this.starts[span] = this.starts[span - 1] + lengths[span - 1];
      }
    }
  }

  spans(row, from, to, visit) {
    const { starts, lengths } = this;
    const last = this.first[row + 1];
    for (let i = lastAtMost(starts, from, this.first[row], last); i < last && starts[i] <= to; i++) {
      if (!lengths[i]) continue;
      const [step, state] = [Math.floor(i / STATES.length), i % STATES.length];
      const name = this.names[(state ? this.call : this.work)[step]];
      visit(state, starts[i], starts[i] + lengths[i], 1, name);
    }
  }

  describe(row, time) {
    let lines = [];
    this.spans(row, time, time, (state, start, end, _, name) => {
      lines = [name, `${STATES[state]}: ${formatTime(end - start, 3)} from ${formatTime(start, 6)}`];
    });
    return lines.filter(Boolean);
  }
}

/** The share of each state in equal stretches of time. */
class Cells {
  constructor({ columns, perRow, percents }, runTime) {
    Object.assign(this, { columns, perRow, percents, width: runTime / columns });
  }

  spans(row, from, to, visit) {
    const { columns, percents, width } = this;
    const last = Math.min(Math.floor(to / width), columns - 1);
    for (let column = Math.floor(from / width); column <= last; column++) {
      for (let state = 0; state < percents.length; state++) {
        const percent = percents[state][row * columns + column];
        if (percent) visit(state, column * width, (column + 1) * width, percent / 100, "");
      }
    }
  }

  describe(row, time) {
    const lines = [`a cell of ${formatTime(this.width, 3)}`];
    if (this.perRow > 1) lines[0] += ` and ${this.perRow} processors`;
    this.spans(row, time, time, (state, _start, _end, weight) =>
      lines.push(`${STATES[state]}: ${Math.round(100 * weight)}%`),
    );
    return lines;
  }
}

/** Paints rows of `lanes` into an image. A pixel mixes the colours of all that it covers. */
function paintLanes(lanes, { from, to, top, bottom }, width, height) {
  const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
  const colours = STATES.map((state) => channels(cssValue(`--${state}`)));
  const sums = new Float32Array(4 * width * height);
  const scale = width / (to - from);
  for (let row = top; row < bottom; row++) {
    const line = Math.floor(((row - top) * height) / (bottom - top)) * width;
    lanes.spans(row, from, to, (state, start, end, weight) => {
      const left = Math.max((start - from) * scale, 0);
      const right = Math.min((end - from) * scale, width);
      const colour = colours[state];
      for (let x = Math.floor(left); x < right; x++) {
        const cover = weight * (Math.min(right, x + 1) - Math.max(left, x));
        const at = 4 * (line + x);
        for (let channel = 0; channel < 3; channel++) sums[at + channel] += cover * colour[channel];
        sums[at + 3] += cover;
      }
    });
  }
  const image = new ImageData(width, height);
  const pixels = image.data;
  for (let at = 0; at < sums.length; at += 4) {
    if (!sums[at + 3]) continue;
    for (let channel = 0; channel < 3; channel++) pixels[at + channel] = sums[at + channel] / sums[at + 3];
    pixels[at + 3] = 255;
  }
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
