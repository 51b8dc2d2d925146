// Sorts, filters, zooms and links the views. Names only ever pass through textContent.
"use strict";
const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const headings = all("#calls th");
const rows = new Map(all("#calls tbody tr").map((row) => [row.dataset.call, row]));
const marks = new Map([...rows.keys()].map((call) => [call, []]));
for (const mark of all("[data-call]")) marks.get(mark.dataset.call).push(mark);

headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const isText = heading.classList.contains("text");
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : isText || column === 0;
  for (const each of headings) each.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const collator = new Intl.Collator(undefined, { numeric: true });
  const order = (a, b) => isText ? collator.compare(a.textContent, b.textContent) : a.dataset.value - b.dataset.value;
  const sorted = [...rows.values()].sort((a, b) => (ascending ? 1 : -1) * order(a.cells[column], b.cells[column]));
  for (const row of sorted) byId("calls").tBodies[0].append(row);
}));

byId("filter").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  let count = 0, share = 0;
  for (const [call, row] of rows) {
    row.hidden = ![...row.querySelectorAll(".text")].some((cell) => cell.textContent.toLowerCase().includes(wanted));
    for (const mark of marks.get(call)) mark.classList.toggle("dim", row.hidden);
    if (row.hidden) continue;
    count += 1;
    share += Number(row.querySelector(".share").dataset.value);
  }
  byId("matches").textContent = wanted ? `${count} of ${rows.size} calls, ${(100 * share).toFixed(1)}% of the run` : "";
});

function describe(mark) {
  const cells = [...rows.get(mark.dataset.call).cells];
  const texts = cells.map((cell) => (cell.querySelector("summary") ?? cell).textContent);
  const figures = texts.slice(3, -1).map((text, at) => `${headings[at + 3].textContent}\u00a0${text}`);
  const buffer = mark.dataset.buffer ? [`writes ${mark.dataset.buffer}`] : [];
  return [`#${texts[0]} ${texts[1]}`, ...buffer, texts[2], texts.at(-1), figures.join(" \u00b7 ")].join("\n");
}

let lit = [];
function light(call) {
  for (const mark of lit) mark.classList.remove("lit");
  lit = marks.get(call) ?? [];
  for (const mark of lit) mark.classList.add("lit");
}

document.addEventListener("mousemove", (event) => {
  const mark = event.target.closest?.("[data-call]"), tip = byId("tip");
  light(mark?.dataset.call);
  tip.hidden = !(mark instanceof SVGElement);
  if (tip.hidden) return;
  tip.textContent = describe(mark);
  tip.style.left = "0";  // so that it is measured at its full width
  const above = event.clientY + tip.offsetHeight + 24 > innerHeight;
  tip.style.top = `${above ? event.clientY - tip.offsetHeight - 12 : event.clientY + 16}px`;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
});

const strips = all(".strip svg");
const duration = strips[0].viewBox.baseVal.width;

function show(start, end) {
  for (const strip of strips) Object.assign(strip.viewBox.baseVal, { x: start, width: end - start });
  const rough = (end - start) / 8, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [unit, scale] = step >= 100 ? ["ms", 1000] : ["\u00b5s", 1];
  byId("axis").replaceChildren();
  for (let tick = Math.ceil(start / step); tick * step < end - step / 3; tick++) {
    const label = byId("axis").appendChild(document.createElement("span"));
    label.textContent = `${Number((tick * step / scale).toPrecision(10))} ${unit}`;
    label.style.left = `${100 * (tick * step - start) / (end - start)}%`;
  }
}

for (const strip of strips) {
  strip.addEventListener("dblclick", () => show(0, duration));
  strip.addEventListener("mousedown", (down) => {
    if (down.button !== 0) return;
    const box = strip.getBoundingClientRect(), { x, width } = strip.viewBox.baseVal;
    const range = (event) => [down.clientX, Math.min(Math.max(event.clientX, box.left), box.right)].sort((a, b) => a - b);
    const selection = Object.assign(document.createElement("div"), { id: "selection" });
    const drag = (event) => {
      const [left, right] = range(event);
      selection.style.left = `${left - strip.parentNode.getBoundingClientRect().left}px`;
      selection.style.width = `${right - left}px`;
      strip.after(selection);
    };
    addEventListener("mousemove", drag);
    addEventListener("mouseup", (event) => {
      removeEventListener("mousemove", drag);
      selection.remove();
      const [left, right] = range(event);
      const [start, end] = [left, right].map((pixel) => x + width * (pixel - box.left) / box.width);
      if (right - left > 4 && end - start > 0.01) show(start, end);
    }, { once: true });
  });
}
show(0, duration);
