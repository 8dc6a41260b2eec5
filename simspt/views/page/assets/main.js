// Unpacks the data and plotly.js, which the page holds as gzip in base64, and starts each part.

function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const data = JSON.parse(await unpack("packed-data"));
showSliders(data.sliders);
showTimeline(data.timelines);
const plotly = document.createElement("script");
plotly.textContent = await unpack("packed-plotly");
document.head.append(plotly);
await showCharts(data.charts);
document.body.dataset.ready = "yes";
