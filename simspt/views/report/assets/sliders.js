// The sliders. A point is a list of costs, one for each slider; 1 leaves the run as it is.

/** The two neighbours of `value` among `rising`, each as [index, weight]. */
function neighbours(rising, value) {
  if (rising.length === 1) return [[0, 1]];
  const low = Math.min(lastAtMost(rising, value), rising.length - 2);
  const weight = clamp((value - rising[low]) / (rising[low + 1] - rising[low]), 0, 1);
  return [[low, 1 - weight], [low + 1, weight]];
}

class Surface {
  /** `figure` picks a point's likely time (0), or its low or high bound if it has any. */
  constructor({ start, axes: given, grid: corners }, figure = 0) {
    const picked = (points) => points.map((figures) => figures[figure] ?? figures[0]);
    const axes = given.map((axis) => ({ ...axis, times: picked(axis.times) }));
    const grid = picked(corners);
    Object.assign(this, { start, axes });
    const extend = (points, axis) => points.flatMap((p) => axis.together.map((cost) => [...p, cost]));
    this.corners = axes.reduce(extend, [[]]).map((point, index) => ({ point, time: grid[index] }));
    const alone = axes.flatMap((axis, moved) =>
      axis.alone.map((cost, index) => ({
        point: axes.map((_, each) => (each === moved ? cost : 1)),
        time: axis.times[index],
      })),
    );
    this.replayed = [...alone, ...this.corners];
  }

  /** The run time if the sliders' effects simply added up. */
  additive(point) {
    let time = this.start;
    this.axes.forEach((axis, each) => {
      for (const [index, weight] of neighbours(axis.alone, point[each])) {
        time += weight * (axis.times[index] - this.start);
      }
    });
    return time;
  }

  /** What the surrounding corners say that adding up misses. */
  interaction(point) {
    let corners = [[0, 1]];
    this.axes.forEach(({ together }, each) => {
      const pair = neighbours(together, point[each]);
      corners = corners.flatMap(([at, share]) =>
        pair.map(([index, weight]) => [at * together.length + index, share * weight]),
      );
    });
    const missed = ({ point, time }) => time - this.additive(point);
    return corners.reduce((sum, [at, weight]) => sum + weight * missed(this.corners[at]), 0);
  }

  /** The time, and unless it was replayed, the nearest replayed times on either side. */
  at(point) {
    const timesWhere = (holds) =>
      this.replayed
        .filter((known) => known.point.every((cost, each) => holds(cost, point[each])))
        .map((known) => known.time);
    const [exact] = timesWhere((cost, asked) => cost === asked);
    if (exact !== undefined) return { time: exact };
    const cheaper = Math.max(0, ...timesWhere((cost, asked) => cost <= asked));
    const dearer = Math.min(...timesWhere((cost, asked) => cost >= asked));
    const bounds = [Math.min(cheaper, dearer), Math.max(cheaper, dearer)];
    return { time: clamp(this.additive(point) + this.interaction(point), ...bounds), bounds };
  }
}

function describeBounds([low, high]) {
  const [from, to] = [low, high].map((seconds) => formatTime(seconds * 1e9));
  if (low > 0 && high < Infinity) return `Not replayed. Replayed points on either side give ${from} and ${to}.`;
  if (low > 0) return `Not replayed, and only a faster point bounds it, at ${from}.`;
  if (high < Infinity) return `Not replayed, and only a slower point bounds it, at ${to}.`;
  return "Not replayed, and no replayed point bounds it.";
}

function showAnswer({ time, bounds }, start) {
  const change = start ? Math.round(1000 * (time / start - 1)) / 10 : 0;
  byId("predicted").textContent = bounds ? `≈ ${formatTime(time * 1e9, 3)}` : formatTime(time * 1e9);
  byId("predicted").dataset.seconds = time;
  byId("change").textContent = `${change > 0 ? "+" : ""}${change.toFixed(1)}%`;
  byId("basis").textContent = byId("basis").className = bounds ? "interpolated" : "replayed";
  byId("bounds").textContent = bounds ? describeBounds(bounds) : "This very point was replayed.";
}

function describeReadings([time, low, high], doubts) {
  const [from, to] = [Math.min(low, time), Math.max(high, time)].map((s) => formatTime(s * 1e9));
  return doubts && from !== to ? `The recording ${doubts}, so the run may take from ${from} to ${to}.` : "";
}

function showSliders(data) {
  const inputs = [...document.querySelectorAll("#sliders input")];
  if (!inputs.length) return;
  const surfaces = [0, 1, 2].map((figure) => new Surface(data, figure));
  const chosen = (list) => inputs.map((input, each) => data.axes[each][list][input.value]);

  function update() {
    const point = chosen("stops");
    chosen("labels").forEach((label, each) => {
      inputs[each].previousElementSibling.textContent = label;
      inputs[each].setAttribute("aria-valuetext", label);
    });
    const answers = surfaces.map((surface) => surface.at(point));
    showAnswer(answers[0], data.start);
    byId("readings").textContent = describeReadings(answers.map(({ time }) => time), data.doubts);
    const options = chosen("options").filter(Boolean);
    byId("command").textContent = [data.command, ...options].join(" ");
  }

  byId("sliders").oninput = update;
  byId("rest").onclick = () => {
    for (const input of inputs) input.value = input.defaultValue;
    update();
  };
  update();
}
