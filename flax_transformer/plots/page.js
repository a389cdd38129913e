// Plotly's own menus and legends ignore the keyboard, and its figures ignore a narrow screen.
for (const figure of document.querySelectorAll("figure")) {
  const plot = figure.querySelector(".plotly-graph-div");
  figure.querySelectorAll("select").forEach((select, i) => {
    select.onchange = () => {
      const { method, args } = plot.layout.updatemenus[i].buttons[select.selectedIndex];
      Plotly[method](plot, ...structuredClone(args));
    };
  });
  followWidth(plot);
  makeLegendFocusable(plot);
  plot.on("plotly_afterplot", () => makeLegendFocusable(plot));
}

// On a narrow screen, panels go one below another.
function followWidth(plot) {
  const { grid, height } = structuredClone(plot.layout);
  const rows = grid?.rows * grid?.columns;
  const stacked = { grid: { ...grid, rows, columns: 1, ygap: 0.35 }, height: 100 + 260 * rows };
  new ResizeObserver(async () => {
    const width = plot.clientWidth;
    if (String(width) === plot.dataset.width) return;
    const panels = width < 600 ? stacked : { grid, height };
    await Plotly.relayout(plot, { width, ...(grid && panels) });
    plot.dataset.width = width;
  }).observe(plot);
}

function makeLegendFocusable(plot) {
  for (const item of plot.querySelectorAll(".legendtoggle")) {
    Object.assign(item, { tabIndex: 0, role: "button", ariaLabel: `Show or hide ${item.parentNode.textContent}` });
    item.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      for (const type of ["mousedown", "mouseup"]) item.dispatchEvent(new MouseEvent(type));
    };
  }
}
