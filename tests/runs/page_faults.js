// What a reader would find wrong with the page as it is drawn: text that overflows, is chopped up, or is too faint.
() => {
  const faults = new Set();
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (color) => {
    pixel.fillStyle = color;
    pixel.fillRect(0, 0, 1, 1);
  };
  const luminance = () => {
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };

  const ratios = new Map();
  function checkContrast(node, color, text) {
    const layers = [];
    for (let layer = node; layer; layer = layer.parentElement) layers.unshift(getComputedStyle(layer).backgroundColor);
    const key = [...layers, color].join();
    if (!ratios.has(key)) {
      layers.forEach(paint);
      const behind = luminance();
      paint(color);
      ratios.set(key, Math.max(behind / luminance(), luminance() / behind));
    }
    if (ratios.get(key) < 4.5) faults.add(`faint: ${text}, at ${ratios.get(key).toFixed(2)}`); // WCAG's AA
  }

  if (document.documentElement.scrollWidth > innerWidth) faults.add("the page scrolls sideways");
  for (const box of document.querySelectorAll(".card, .scroll"))
    if (box.scrollWidth > box.clientWidth) faults.add(`overflows: ${box.textContent.slice(0, 30)}`);
  for (const line of document.querySelectorAll("[data-gutter]"))
    checkContrast(line, getComputedStyle(line, "::before").color, "a line number");

  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); ) {
    checkContrast(text.parentElement, getComputedStyle(text.parentElement).color, text.data.slice(0, 30));
    if (!text.parentElement.closest("td, th")) continue;
    for (const word of text.data.matchAll(/(?<!\S)\w{2,20}(?!\S)/g)) {
      const range = new Range();
      range.setStart(text, word.index);
      range.setEnd(text, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((part) => part.top)).size > 1) faults.add(`broken: ${word[0]}`);
    }
  }
  return [...faults];
}
