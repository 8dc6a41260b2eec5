"""What the browser tests read off the page."""

CANVAS = "#timeline canvas"


def text(browser, selector):
    return browser.on(selector, "e.textContent")


def frame(browser):
    return browser.on("#timeline", "[Number(e.dataset.from), Number(e.dataset.to)]")


def tip_at(browser, across, down, selector=CANVAS):
    browser.mouse("Moved", selector, across, down)
    return browser.on("#tip", "e.hidden ? '' : e.textContent")
