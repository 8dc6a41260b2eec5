// Draws the charts that charts.py describes, in the page's own style.

function drawChart(element, { data, layout }) {
  const axis = { gridcolor: cssValue("--rule"), zeroline: false, automargin: true, fixedrange: true };
  const styled = {
    height: 300,
    margin: { l: 50, r: 10, t: 10, b: 45 },
    font: { family: getComputedStyle(document.body).fontFamily, color: cssValue("--quiet") },
    showlegend: false,
    dragmode: false,
    ...layout,
    xaxis: { ...axis, ticks: "outside", tickcolor: axis.gridcolor, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  };
  element.style.height = `${styled.height}px`;
  return Plotly.react(element, data, styled, { responsive: true, displayModeBar: false });
}

async function showCharts(charts) {
  for (const [id, chart] of Object.entries(charts)) {
    if (byId(`chart-${id}`)) await drawChart(byId(`chart-${id}`), chart);
  }
  const choice = byId("iterated");
  if (!choice) return;
  choice.onchange = () => drawChart(byId("chart-iterations"), charts[choice.value]);
  await choice.onchange();
}
