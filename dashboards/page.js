for (const plot of document.querySelectorAll(".plot")) {
  const { data, layout } = JSON.parse(plot.firstElementChild.textContent);
  plot.replaceChildren();
  plot.style.height = `${layout.height}px`;
  Plotly.newPlot(plot, data, layout, { responsive: true, displayModeBar: false, showTips: false });
}
