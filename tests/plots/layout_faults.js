// Every text on the page that is cut off at a side, or printed over another.
() => {
  const corners = ({ x, y, width, height }) => {
    const [top, bottom] = [y + 0.2 * height, y + 0.8 * height]; // a line's box is taller than its ink
    const [left, right] = [x + 0.5, x + width - 0.5];
    return [[left, top], [right, top], [right, bottom], [left, bottom]].map((xy) => new DOMPoint(...xy));
  };
  const boxes = [];
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    const element = node.parentElement.closest("text") ?? node.parentElement;
    if (!node.data.trim() || !element.checkVisibility({ opacityProperty: true })) continue;
    const add = (points) => boxes.push({ element, text: node.data, points });
    if (element instanceof SVGElement) {
      add(corners(element.getBBox()).map((point) => point.matrixTransform(element.getScreenCTM())));
    } else {
      const range = document.createRange();
      range.selectNode(node);
      [...range.getClientRects()].forEach((rect) => add(corners(rect)));
    }
  }

  const faults = [];
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page is too wide");
  for (const { element, text, points } of boxes) {
    for (let outer = element; outer; outer = outer.parentElement) {
      if (getComputedStyle(outer).overflowX === "visible" && outer !== document.body) continue;
      const { left, right, top, bottom } = outer.getBoundingClientRect();
      const scrolls = getComputedStyle(outer).overflowY === "auto";
      const outside = ({ x, y }) => x < left || x > right || (!scrolls && (y < top || y > bottom));
      if (points.some(outside)) faults.push(`cut off: ${text}`);
    }
  }

  // Two rectangles, turned or not, are apart if the direction of one of their sides separates them.
  const apart = (a, b) => [0, 1].some((side) => {
    const [dx, dy] = [a[side + 1].x - a[side].x, a[side + 1].y - a[side].y];
    const [along, others] = [a, b].map((points) => points.map(({ x, y }) => x * dx + y * dy));
    return Math.max(...along) <= Math.min(...others) || Math.max(...others) <= Math.min(...along);
  });
  boxes.forEach((box) => (box.top = Math.min(...box.points.map(({ y }) => y))));
  boxes.sort((a, b) => a.top - b.top);
  boxes.forEach((a, i) => {
    const bottom = Math.max(...a.points.map(({ y }) => y));
    for (let j = i + 1; boxes[j]?.top < bottom; j++) {
      const b = boxes[j];
      if (a.element === b.element || apart(a.points, b.points) || apart(b.points, a.points)) continue;
      faults.push(`overprinted: ${a.text} and ${b.text}`);
    }
  });
  return [...new Set(faults)];
}
