// Unpacks the data, which the page holds as gzip in base64, and starts each part.

function unpack(text) {
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await unpack(atob(byId("packed-data").textContent));
showTips();
showSliders(data.sliders);
showFlame(data.flame);
showTimeline(data.timelines);
showCharts(data.charts);
document.body.dataset.ready = "yes";
