// The first screen is plain HTML. Plotly is compiled after it shows, and the charts are drawn one at a time, so the
// page answers throughout.
async function drawCharts() {
  const pause = () => new Promise((resolve) => setTimeout(resolve));
  await pause();
  const library = document.createElement("script");
  library.textContent = document.getElementById("plotly").textContent;
  document.head.append(library);
  const waiting = [...document.querySelectorAll(".plot")];
  const distance = (plot) => Math.abs(plot.getBoundingClientRect().top);
  while (waiting.length) {
    const plot = waiting.sort((a, b) => distance(a) - distance(b)).shift();
    const { data, layout } = JSON.parse(plot.firstElementChild.textContent);
    plot.replaceChildren();
    layout.margin.l += Math.min(labelWidth(layout), plot.clientWidth / 2);
    await Plotly.newPlot(plot, data, layout, { responsive: true, displayModeBar: false, showTips: false });
    await pause();
  }
  document.body.dataset.drawn = "";
}

// Plotly calls this as it starts; see plotly_bundle.py. It always has the scatter type.
function loadTraceTypes(loaders) {
  const missing = new Set(["bar", "box"]);
  const types = [];
  for (const load of loaders) {
    if (missing.size === 0) break;
    types.push(load());
    missing.delete(types.at(-1).name);
  }
  return types;
}

// Plotly's own automargin would draw each chart twice.
const ruler = document.createElement("canvas").getContext("2d");
function labelWidth({ font, yaxis }) {
  ruler.font = `${font.size}px ${font.family}`;
  return Math.max(0, ...(yaxis.ticktext ?? []).map((label) => ruler.measureText(label).width));
}

// A table is a tree by its rows' depths. Sorting orders each row's children, and a third click restores the order.
function enliven(sheet) {
  const body = sheet.querySelector("tbody");
  const root = { children: [], open: true };
  const nodes = [];
  const ancestors = [root];
  for (const row of body.rows) {
    const node = { row, children: [], open: true };
    ancestors.length = Math.min(ancestors.length, Number(row.dataset.depth) + 1);
    ancestors.at(-1).children.push(node);
    ancestors.push(node);
    nodes.push(node);
  }
  const isKernel = (node) => node.row.classList.contains("kernel");
  const filter = sheet.querySelector("input");
  const unfold = sheet.querySelector(".unfold");
  let kernelsShown = false;
  let order = () => 0;

  // Open, a stage shows its stages; its own kernels show once asked for.
  function show(node, visible, inMatch) {
    const wanted = filter?.value.toLowerCase();
    const matches = Boolean(wanted) && (inMatch || node.row?.cells[0].title.toLowerCase().includes(wanted));
    let found = matches;
    for (const child of node.children) {
      const unfolded = node.open && (!isKernel(child) || node.kernels);
      found = show(child, visible && unfolded, matches) || found;
    }
    if (node.row) node.row.hidden = wanted ? !found : !visible;
    node.toggle?.setAttribute("aria-expanded", node.children.some((child) => !child.row.hidden));
    return found;
  }
  const refresh = () => show(root, true, false);

  function arrange(node) {
    for (const child of [...node.children].sort(order)) {
      body.append(child.row);
      arrange(child);
    }
  }

  for (const node of unfold ? nodes.filter((node) => node.children.length) : []) {
    node.toggle = Object.assign(document.createElement("button"), { className: "toggle", ariaLabel: "Fold or unfold" });
    node.row.cells[0].prepend(node.toggle);
    node.toggle.onclick = () => {
      node.open = node.kernels = node.toggle.getAttribute("aria-expanded") === "false";
      refresh();
    };
  }
  if (unfold) {
    filter.oninput = refresh;
    unfold.onclick = () => {
      kernelsShown = !kernelsShown;
      unfold.textContent = kernelsShown ? "Hide kernels" : "Show kernels";
      for (const node of nodes) Object.assign(node, { open: true, kernels: kernelsShown });
      refresh();
    };
    refresh();
  }

  const headings = [...sheet.querySelectorAll("th")];
  headings.forEach((heading, column) => {
    heading.onclick = () => {
      const numeric = heading.classList.contains("number");
      const cycle = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
      const direction = cycle[cycle.indexOf(heading.ariaSort) + 1] ?? null;
      for (const other of headings) other.ariaSort = other === heading ? direction : null;
      const sign = { ascending: 1, descending: -1 }[direction] ?? 0;
      const key = ({ row }) => (numeric ? row.cells[column].dataset.value : row.cells[column].textContent);
      const compare = numeric ? (a, b) => a - b : (a, b) => a.localeCompare(b, "en", { numeric: true });
      order = (a, b) => sign && (!key(a) - !key(b) || sign * compare(key(a), key(b))); // blanks come last
      arrange(root);
    };
  });
}

document.getElementById("copy")?.addEventListener("click", async ({ target }) => {
  const markdown = document.getElementById("markdown");
  try {
    await navigator.clipboard.writeText(markdown.value);
    target.textContent = "Copied";
  } catch {
    markdown.hidden = false; // the browser withholds the clipboard from pages served over plain HTTP
    markdown.select();
    target.textContent = "Press Ctrl-C";
  }
});

document.getElementById("theme")?.addEventListener("click", () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});

document.querySelectorAll(".sheet").forEach(enliven);
addEventListener("load", drawCharts);
