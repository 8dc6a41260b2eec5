// The one tooltip. Unlike a browser's own, it also answers a tap, and it stays inside the window.

const TIP_MARGIN = 6;

function showTip(text, { clientX, clientY, pointerType }) {
  const tip = byId("tip");
  Object.assign(tip, { textContent: text, hidden: !text });
  if (!text) return;
  tip.style.left = "0";
  const { clientWidth, clientHeight } = document.documentElement;
  const { width, height } = tip.getBoundingClientRect();
  const [above, below] = [clientY - 20 - height, clientY + 16];
  const goesAbove = pointerType === "touch" ? above >= TIP_MARGIN : below + height > clientHeight - TIP_MARGIN;
  tip.style.left = `${clamp(clientX + 12, TIP_MARGIN, clientWidth - width - TIP_MARGIN)}px`;
  tip.style.top = `${clamp(goesAbove ? above : below, TIP_MARGIN, clientHeight - height - TIP_MARGIN)}px`;
}

const hideTip = () => (byId("tip").hidden = true);

/** A finger leaves as soon as it is lifted, and its tip stays until the next touch. */
const hideTipOfMouse = (event) => event.pointerType === "touch" || hideTip();

function showTips() {
  for (const type of ["pointerdown", "touchmove", "wheel", "keydown"]) addEventListener(type, hideTip, true);
  for (const element of document.querySelectorAll("[data-tip]")) {
    element.onpointermove = element.onpointerdown = (event) => showTip(element.dataset.tip, event);
    element.onpointerleave = hideTipOfMouse;
  }
}
