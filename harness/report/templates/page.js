"use strict";

// Return the value that a cell sorts by: the number that its data-sort attribute or its text begins with, or else the
// text itself. An empty cell returns null, and sorts last.
function sortKey(cell) {
  const text = (cell.dataset.sort ?? cell.textContent).trim();
  if (text === "" || text === "–") return null;
  const number = cell.matches("th, .text, .prose") ? NaN : parseFloat(text.replaceAll(",", ""));
  return Number.isNaN(number) ? text : number;
}

function sortBy(table, heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const cell of heading.parentElement.cells) cell.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const collator = new Intl.Collator(undefined, { numeric: true });
  const rows = [...table.tBodies[0].rows].map((row) => [sortKey(row.cells[heading.cellIndex]), row]);
  rows.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
  });
  table.tBodies[0].append(...rows.map(([, row]) => row));
}

function addFilter(table) {
  const label = Object.assign(document.createElement("label"), { className: "filter" });
  const input = Object.assign(document.createElement("input"), { type: "search" });
  const count = document.createElement("output");
  input.setAttribute("aria-label", `Filter: ${table.parentElement.getAttribute("aria-label")}`);
  const apply = () => {
    const words = input.value.toLowerCase().split(/\s+/);
    const rows = [...table.tBodies[0].rows];
    for (const row of rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
    count.value = input.value ? `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows` : "";
  };
  input.addEventListener("input", apply);
  // After Back, the browser restores the text without an input event, and may do so after "pageshow".
  addEventListener("pageshow", () => setTimeout(apply));
  label.append("Filter", input, count);
  table.parentElement.before(label);
}

// Say how many columns lie beyond the right edge, since many browsers hide their scroll bars.
function addScrollHint(table) {
  const region = table.parentElement;
  const hint = Object.assign(document.createElement("p"), { className: "aside more-columns" });
  const update = () => {
    const edge = region.getBoundingClientRect().right + 1;
    const count = [...table.tHead.rows[0].cells].filter((cell) => cell.getBoundingClientRect().right > edge).length;
    hint.hidden = region.scrollWidth <= region.clientWidth + 1;
    hint.textContent = count ? `Scroll for ${count} more column${count > 1 ? "s" : ""} →` : "← Scroll back";
  };
  region.addEventListener("scroll", update);
  new ResizeObserver(update).observe(region);
  region.before(hint);
}

for (const table of document.querySelectorAll("table")) {
  if (table.tBodies[0].rows.length < 2) continue;
  for (const heading of table.tHead.rows[0].cells) {
    const button = Object.assign(document.createElement("button"), { type: "button" });
    button.append(...heading.childNodes);
    button.addEventListener("click", () => sortBy(table, heading));
    heading.append(button);
  }
  if (!table.classList.contains("grid")) addFilter(table);
}
document.querySelectorAll("table").forEach(addScrollHint);

// Expand the log of the row that the address points to.
function openTarget() {
  document.querySelector(":target details")?.setAttribute("open", "");
}
addEventListener("hashchange", openTarget);
addEventListener("load", openTarget);

// A run's page may be shared without the rest of the site. It links to the index only if the reader came from the site,
// or if a web server serves it from a run's folder.
const served = location.protocol.startsWith("http");
const inRunFolder = /\/\d{8}T\d{6}Z-[\w-]+\/(index\.html)?$/.test(location.pathname);
if (document.body.matches(".run") && (location.hash === "#site" || (served && inRunFolder))) {
  const nav = document.createElement("nav");
  nav.append(Object.assign(document.createElement("a"), { href: "../index.html", textContent: "All runs" }));
  document.body.prepend(nav);
}

// Local links lead into the results folder, which a web server does not serve, so they become plain text there.
if (served) for (const link of document.querySelectorAll("a.local")) link.replaceWith(...link.childNodes);
