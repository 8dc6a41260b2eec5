// Zooming and pointing. The pictures before and after a what-if always show the same frame.

const SHORTEST_FRAME_NS = 20;

function showTimeline(views) {
  const rowCount = Math.max(...views.map((view) => view.rows.length));
  const names = views.flatMap((view) => view.rows);
  const longestName = names.reduce((a, b) => (b.length >= a.length ? b : a));
  const layout = { rowCount, longestName, mostHeight: views.length > 1 ? 288 : 512 };
  const canvases = document.querySelectorAll("#timeline canvas");
  const pictures = views.map((view, each) => new Picture(canvases[each], view, layout));
  const end = Math.max(SHORTEST_FRAME_NS, ...views.map((view) => view.runTime));
  const whole = { from: 0, to: end, top: 0, bottom: rowCount };
  let frame = whole;

  function draw() {
    const layers = { path: byId("show-path").checked, links: byId("show-links").checked };
    const isComplete = pictures.map((picture) => picture.draw(frame, layers)).every(Boolean);
    const hint = isComplete ? "" : `; zoom in to see ${byId("show-links").parentNode.innerText.trim()}`;
    byId("shown").textContent = `${formatTime(frame.to - frame.from, 3)} in view${hint}`;
    Object.assign(byId("timeline").dataset, frame);
  }

  function show(from, length, rows = frame) {
    length = clamp(length, SHORTEST_FRAME_NS, end);
    from = clamp(from, 0, end - length);
    frame = { from, to: from + length, top: rows.top, bottom: rows.bottom };
    draw();
  }

  function zoom(factor, around = (frame.from + frame.to) / 2) {
    const more = factor > 1 ? Math.ceil(((frame.bottom - frame.top) * (factor - 1)) / 2) : 0;
    const rows = { top: Math.max(frame.top - more, 0), bottom: Math.min(frame.bottom + more, rowCount) };
    show(around - (around - frame.from) * factor, (frame.to - frame.from) * factor, rows);
  }

  const pan = (share) => show(frame.from + share * (frame.to - frame.from), frame.to - frame.from);
  byId("zoom-in").onclick = () => zoom(1 / 3);
  byId("zoom-out").onclick = () => zoom(3);
  byId("earlier").onclick = () => pan(-0.5);
  byId("later").onclick = () => pan(0.5);
  byId("whole").onclick = () => show(0, end, whole);
  byId("show-path").onchange = byId("show-links").onchange = draw;
  for (const picture of pictures) listen(picture, { draw, show, zoom });
  new ResizeObserver(draw).observe(canvases[0]);
  draw();
}

function listen(picture, { draw, show, zoom }) {
  const { canvas } = picture;
  let pressed = null;

  /** Where rows are too thin to be named, a drag that goes up or down picks rows as well. */
  function rowsUpTo(event) {
    const rows = [pressed.row, picture.locate(event).row];
    const picksRows = picture.rowHeight < TEXT_HEIGHT && Math.abs(event.clientY - pressed.y) > 16;
    return picksRows ? { top: Math.min(...rows), bottom: Math.max(...rows) + 1 } : picture.frame;
  }

  canvas.onpointerdown = (event) => {
    pressed = { ...picture.locate(event), x: event.clientX, y: event.clientY };
    canvas.setPointerCapture(event.pointerId);
    showTip(picture.describe(pressed), event);
  };
  canvas.onpointermove = (event) => {
    const place = picture.locate(event);
    showTip(pressed ? "" : picture.describe(place), event);
    if (pressed) picture.shade(pressed.time, place.time, rowsUpTo(event));
  };
  canvas.onpointerup = (event) => {
    const { time } = picture.locate(event);
    const isDrag = pressed && Math.abs(event.clientX - pressed.x) > 4;
    if (isDrag) show(Math.min(time, pressed.time), Math.abs(time - pressed.time), rowsUpTo(event));
    else draw();
    pressed = null;
  };
  canvas.onpointercancel = canvas.onpointerleave = (event) => {
    if (pressed) draw();
    pressed = null;
    showTip("", event);
  };
  canvas.ondblclick = () => byId("whole").click();
  canvas.onwheel = (event) => {
    if (!event.ctrlKey) return; // A plain wheel scrolls the page. A pinch counts as Ctrl.
    event.preventDefault();
    zoom(Math.exp(clamp(event.deltaY / 100, -0.5, 0.5)), picture.locate(event).time);
  };
}
