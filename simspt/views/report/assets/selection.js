// The chosen span of the timeline, the way from a wait to its cause, and the keys for both.

class SpanSelection {
  constructor(controls) {
    Object.assign(this, { controls, trail: [] });
    byId("follow").onclick = () => this.follow();
    byId("back").onclick = () => this.back();
  }

  /** `wait` is the span that led here, if any. */
  choose(picture, span, wait = null) {
    if (!span) return;
    this.trail = wait ? [...this.trail, { picture, span: wait, frame: this.controls.frame() }] : [];
    this.mark(picture, span, wait);
    this.controls.reveal(picture, [span, wait].filter(Boolean));
  }

  /** A click or a tap. On a wait, it goes on to the cause. */
  pick(picture, span) {
    this.trail = [];
    this.mark(picture, span);
    if (!this.follow()) this.controls.draw();
  }

  follow() {
    const cause = this.span && this.picture.lanes.cause(this.span);
    this.choose(this.picture, cause, this.span);
    return Boolean(cause);
  }

  back() {
    if (!this.trail.length) return;
    const { picture, span, frame } = this.trail.pop();
    this.mark(picture, span);
    this.controls.show(frame.from, frame.to - frame.from, frame);
  }

  mark(picture, span, wait = null) {
    Object.assign(this, { picture, span, wait });
    const sentence = (each) =>
      `${capitalised(picture.view.rows[each.row])}: ${picture.lanes.describe(each).filter(Boolean).join(" · ").replace("into · ", "into ")}`;
    byId("selected").textContent = span ? [wait, span].filter(Boolean).map(sentence).join("\n→ ") : "";
    const cause = span && picture.lanes.cause(span);
    Object.assign(byId("follow"), { hidden: !cause, textContent: cause ? `Go to ${picture.view.rows[cause.row]}` : "" });
    byId("back").hidden = !this.trail.length;
  }
}

function listenToKeys(picture, controls, selection) {
  const { lanes, view } = picture;
  const middle = ({ start, end }) => (start + end) / 2;
  const choose = (span) => selection.choose(picture, span);
  const toRow = (span, row) => view.rows[row] && choose(lanes.at(row, middle(span)));
  const actions = {
    ArrowLeft: (span) => choose(lanes.beside(span, -1)),
    ArrowRight: (span) => choose(lanes.beside(span, 1)),
    ArrowUp: (span) => toRow(span, span.row - 1),
    ArrowDown: (span) => toRow(span, span.row + 1),
    w: (span) => choose(lanes.beside(span, 1, WAITING)),
    Enter: () => selection.follow(),
    Backspace: () => selection.back(),
    Escape: () => selection.pick(picture, null),
    "+": (span) => controls.zoom(1 / 3, middle(span)),
    "-": (span) => controls.zoom(3, middle(span)),
  };
  picture.canvas.onkeydown = (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    const { top, from } = picture.frame;
    const span = (selection.picture === picture && selection.span) || lanes.at(top, from);
    if (span) actions[event.key](span);
  };
}
