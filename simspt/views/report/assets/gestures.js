// Pointing at the timeline. A mouse drags out a range, one finger pans, and two pinch.

const SLOP = { mouse: 4, touch: 10 }; // Pixels that a click or a tap may wander.

function listenToPointers(picture, { draw, show, zoom, frame }, selection) {
  const { canvas } = picture;
  const pressed = new Map(); // By pointer: the place that it took hold of, and where it is `now`.
  let hasMoved = false;

  /** Where rows are too thin to be named, a drag that goes up or down picks rows as well. */
  function rowsBetween(held, event) {
    const rows = [held.row, picture.locate(event).row];
    const picksRows = picture.rowHeight < TEXT_HEIGHT && Math.abs(event.clientY - held.y) > 16;
    return picksRows ? { top: Math.min(...rows), bottom: Math.max(...rows) + 1 } : frame();
  }

  /** Each finger keeps hold of the moment that it touched. */
  function followFingers() {
    const [one, other] = pressed.values();
    let length = frame().to - frame().from;
    if (other) {
      const apart = (a, b) => Math.max(Math.hypot(a.x - b.x, a.y - b.y), SLOP.touch);
      length = (other.length * apart(one, other)) / apart(one.now, other.now);
    }
    const mean = (of) => (of(one) + of(other ?? one)) / 2;
    show(mean((finger) => finger.time) - length * mean((finger) => finger.now.across), length);
  }

  function press(id, now) {
    const { from, to } = frame();
    pressed.set(id, { ...now, time: from + now.across * (to - from), length: to - from, now });
  }

  const placeOf = (event) => ({ ...picture.locate(event), x: event.clientX, y: event.clientY });
  const takeHoldAnew = () => pressed.forEach(({ now }, id) => press(id, now));

  function hover(event) {
    const place = picture.locate(event);
    const span = picture.spanAt(place);
    const leadsOn = span ? picture.lanes.cause(span) : place.isBelow && picture.iterationsAt(place.time);
    canvas.style.cursor = leadsOn ? "pointer" : "";
    showTip(picture.describe(place), event);
  }

  function click(event) {
    const place = picture.locate(event);
    const band = place.isBelow && picture.iterationsAt(place.time, picture.marksInABand);
    showTip(picture.describe(place), event);
    if (band) show(band.start, band.end - band.start);
    else selection.pick(picture, picture.spanAt(place));
  }

  canvas.onpointerdown = (event) => {
    if (event.button) return;
    hasMoved = pressed.size > 0;
    press(event.pointerId, placeOf(event));
    takeHoldAnew();
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const held = pressed.get(event.pointerId);
    if (!held) return hover(event);
    held.now = placeOf(event);
    hasMoved ||= Math.abs(event.clientX - held.x) > (SLOP[event.pointerType] ?? SLOP.touch);
    if (!hasMoved) return;
    hideTip();
    if (event.pointerType === "touch") followFingers();
    else picture.shade(held.time, held.now.time, rowsBetween(held, event));
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    const held = pressed.get(event.pointerId);
    if (!pressed.delete(event.pointerId)) return;
    takeHoldAnew();
    const { time } = picture.locate(event);
    if (event.type === "pointercancel") draw();
    else if (!hasMoved) click(event);
    else if (event.pointerType !== "touch") {
      show(Math.min(time, held.time), Math.abs(time - held.time), rowsBetween(held, event));
    }
  };
  canvas.onpointerleave = hideTipOfMouse;
  canvas.ondblclick = () => byId("whole").click();
  canvas.onwheel = (event) => {
    if (!event.ctrlKey) return; // A plain wheel scrolls the page. A touchpad's pinch counts as Ctrl.
    event.preventDefault();
    zoom(Math.exp(clamp(event.deltaY / 100, -0.5, 0.5)), picture.locate(event).time);
  };
}
