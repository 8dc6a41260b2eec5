// Unpacks the data, which the page holds as gzip in base64, and starts each part.

const bytes = Uint8Array.from(atob(byId("packed-data").textContent), (letter) => letter.charCodeAt(0));
const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
showSliders(data.sliders);
showTimeline(data.timelines);
showCharts(data.charts);
document.body.dataset.ready = "yes";
