// A chart is drawn when it first has a size, so those in closed panes cost nothing.
const config = { displayModeBar: false, typesetMath: false };
const observer = new ResizeObserver((entries) => {
  for (const { target, contentRect: { width, height } } of entries) {
    if (!width) continue;
    const { data, layout } = JSON.parse(target.previousElementSibling.textContent);
    Plotly.react(target, data, { ...layout, width: Math.round(width), height }, config);
  }
});
document.querySelectorAll(".chart").forEach((chart) => observer.observe(chart));
