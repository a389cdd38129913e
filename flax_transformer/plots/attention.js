// A click on a small map chooses it in the large view, and moves there.
const [kindAndLayer, head] = document.querySelectorAll("select");
for (const grid of [...document.querySelectorAll(".plotly-graph-div")].slice(1)) {
  grid.on("plotly_click", ({ points }) => {
    const { meta } = points[0].data;
    kindAndLayer.value = meta.layer;
    head.selectedIndex = meta.head;
    kindAndLayer.onchange();
    head.onchange();
    kindAndLayer.focus({ preventScroll: true });
    kindAndLayer.scrollIntoView({ behavior: "smooth" });
  });
}
