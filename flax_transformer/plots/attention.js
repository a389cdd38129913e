// A click on a small map sets both selectors of the large view, and scrolls to it.
window.addEventListener("load", () => {
  const [large, ...grids] = document.querySelectorAll(".plotly-graph-div");
  for (const grid of grids) {
    grid.on("plotly_click", async ({ points }) => {
      const { layer, head } = points[0].data.meta;
      const [layers, heads] = large.layout.updatemenus;
      const index = layers.buttons.findIndex((button) => button.name === layer);
      const [numbers, axes] = structuredClone(layers.buttons[index].args);
      await Plotly.update(
        large,
        { ...numbers, ...heads.buttons[head].args[0] },
        { ...axes, "updatemenus[0].active": index, "updatemenus[1].active": head },
      );
      large.scrollIntoView({ behavior: "smooth" });
    });
  }
});
