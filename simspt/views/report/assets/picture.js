// One timeline on one canvas. A `frame` is what is in view: {from, to} in ns, and rows {top, bottom}.

const AXIS_HEIGHT = 22;
const TEXT_HEIGHT = 14;
const MOST_INK = 0.4; // Any more messages would hide the lanes.

class Picture {
  constructor(canvas, view, { rowCount, longestName, mostHeight }) {
    Object.assign(this, { canvas, view, pen: canvas.getContext("2d") });
    this.lanes = view.steps ? new Steps(view.steps) : new Cells(view.cells, view.runTime);
    this.height = Math.max((Math.min(rowCount * 44, mostHeight) * view.rows.length) / rowCount, 16);
    this.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    this.pen.font = this.font;
    this.left = Math.ceil(this.pen.measureText(longestName).width) + 10;
    canvas.style.height = `${this.height + AXIS_HEIGHT}px`;
  }

  get rowHeight() { return this.height / (this.frame.bottom - this.frame.top); }
  x(time) { return this.left + (this.width * (time - this.frame.from)) / (this.frame.to - this.frame.from); }
  y(row) { return (row - this.frame.top) * this.rowHeight; }

  /** The time and the row under the pointer. */
  locate({ clientX, clientY }) {
    const { from, to, top, bottom } = this.frame;
    const box = this.canvas.getBoundingClientRect();
    const across = clamp((clientX - box.left - this.left) / this.width, 0, 1);
    const row = clamp(top + Math.floor((clientY - box.top) / this.rowHeight), top, bottom - 1);
    return { time: from + across * (to - from), row };
  }

  describe({ time, row }) {
    if (time > this.view.runTime) return "";
    return [this.view.rows[row], ...this.lanes.describe(row, time)].join("\n");
  }

  /** Returns false if there were too many messages in view to draw. */
  draw(frame, { path, links }) {
    const { canvas, pen } = this;
    const bottom = Math.min(frame.bottom, this.view.rows.length); // The other picture may have more.
    frame = { ...frame, top: Math.min(frame.top, bottom - 1), bottom };
    Object.assign(this, { frame, unshaded: null });
    this.width = Math.max(canvas.clientWidth - this.left, 1);
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: this.font, textBaseline: "middle", imageSmoothingEnabled: false });
    this.drawAxes(frame);
    pen.beginPath();
    pen.rect(this.left, 0, this.width, this.height);
    pen.clip();
    this.drawLanes(frame);
    const isComplete = !(links && this.view.links) || this.drawLinks();
    if (path) this.drawPath();
    if (this.view.steps && this.rowHeight >= TEXT_HEIGHT) this.drawNames(frame);
    return isComplete;
  }

  drawAxes({ from, to, top, bottom }) {
    const { pen } = this;
    pen.fillStyle = cssValue("--quiet");
    const stride = 2 ** Math.max(Math.ceil(Math.log2(TEXT_HEIGHT / this.rowHeight)), 0);
    for (let row = top; row < bottom; row += stride) {
      pen.fillText(this.view.rows[row], 0, Math.max(this.y(row + 0.5), 6));
    }
    const step = roundStep(((to - from) * 90) / this.width);
    const [unit, name] = timeUnit(to);
    const decimals = clamp(Math.ceil(-Math.log10(step / unit) - 1e-9), 0, 12);
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      const [x, label] = [this.x(tick * step), `${((tick * step) / unit).toFixed(decimals)} ${name}`];
      const half = pen.measureText(label).width / 2;
      pen.fillRect(x, this.height, 1, 4);
      pen.fillText(label, Math.min(x, this.left + this.width - half) - half, this.height + 14);
    }
  }

  drawLanes(rows) {
    const { pen, height } = this;
    const lines = Math.min(rows.bottom - rows.top, Math.ceil(height));
    pen.drawImage(paintLanes(this.lanes, rows, this.width, lines), this.left, 0, this.width, height);
    if (this.rowHeight < 6) return;
    const gap = Math.max(Math.round(this.rowHeight / 7), 1);
    for (let row = rows.top; row <= rows.bottom; row++) {
      pen.clearRect(this.left, Math.round(this.y(row) - gap / 2), this.width, gap);
    }
  }

  drawNames({ from, to, top, bottom }) {
    const { pen } = this;
    pen.fillStyle = cssValue("--ink");
    for (let row = top; row < bottom; row++) {
      this.lanes.spans(row, from, to, (_state, start, end, _weight, name) => {
        const left = this.x(Math.max(start, from)) + 4;
        const room = this.x(Math.min(end, to)) - left - 2;
        if (room > 8 && start > from) pen.clearRect(left - 4, this.y(row), 0.7, this.rowHeight);
        if (room < 20 || pen.measureText(name).width > room) return;
        pen.fillText(name, left, this.y(row + 0.45));
      });
    }
  }

  drawLinks() {
    const { pen, frame } = this;
    const { from, to, gaps, lengths } = this.view.links;
    const [lines, heads] = [new Path2D(), new Path2D()];
    let ink = 0; // The length of the lines, for each pixel of the picture.
    for (let i = 0, sent = gaps[0]; i < gaps.length && sent <= frame.to; sent += gaps[++i]) {
      const [upper, lower] = [Math.min(from[i], to[i]), Math.max(from[i], to[i])];
      if (sent + lengths[i] < frame.from || lower < frame.top || upper >= frame.bottom) continue;
      const across = Math.min(this.x(lengths[i]) - this.x(0), this.width);
      const down = Math.min((lower - upper) * this.rowHeight, this.height);
      ink += (10 + Math.hypot(across, down)) / (this.width * this.height);
      if (ink > MOST_INK) return false;
      const [x, y] = [this.x(sent + lengths[i]), this.y(to[i] + 0.5)];
      lines.moveTo(this.x(sent), this.y(from[i] + 0.5));
      lines.lineTo(x, y);
      heads.rect(x - 1.5, y - 1.5, 3, 3);
    }
    Object.assign(pen, { strokeStyle: cssValue("--ink"), fillStyle: cssValue("--ink"), lineWidth: 0.7 });
    pen.globalAlpha = 0.7 - (0.5 * ink) / MOST_INK;
    pen.stroke(lines);
    pen.fill(heads);
    pen.globalAlpha = 1;
    return true;
  }

  drawPath() {
    const { pen, frame } = this;
    const { rows, starts } = this.view.path;
    const [stays, moves] = [new Path2D(), new Path2D()];
    const y = (piece) => this.y(rows[piece] + 0.78);
    const first = lastAtMost(starts, frame.from);
    let piece = first;
    for (; piece < rows.length && starts[piece] <= frame.to; piece++) {
      const end = this.x(Math.min(starts[piece + 1] ?? this.view.runTime, frame.to));
      stays.moveTo(this.x(Math.max(starts[piece], frame.from)), y(piece));
      stays.lineTo(end, y(piece));
      if (!(starts[piece + 1] <= frame.to)) continue;
      moves.moveTo(end, y(piece));
      moves.lineTo(end, y(piece + 1));
    }
    Object.assign(pen, { strokeStyle: cssValue("--path"), lineWidth: 2.5 });
    pen.stroke(stays);
    pen.lineWidth = 0.8;
    if (piece - first < this.width / 6) pen.stroke(moves);
  }

  /** Darkens a selection, on a copy of the picture so that dragging repaints no lanes. */
  shade(from, to, { top, bottom }) {
    const { pen, canvas } = this;
    this.unshaded ??= pen.getImageData(0, 0, canvas.width, canvas.height);
    pen.putImageData(this.unshaded, 0, 0);
    pen.fillStyle = "#1c273344";
    pen.fillRect(this.x(from), this.y(top), this.x(to) - this.x(from), this.y(bottom) - this.y(top));
  }
}
