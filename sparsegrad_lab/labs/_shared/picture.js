// The browser's half of picture.py: show a frame, and tell what is under the pointer.

const REACH = 10; // pixels around a dot that count as on it
const REST = 150; // milliseconds without a draft, before asking for the full frame
const REST_WHILE_HELD = 800;
const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
const KEY_S = 83; // as JupyterLab reads it, which is the same with a Greek or a Cyrillic keyboard

function add(parent, tag, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

// A spot is { region, row, column }. Its text is the region's template, filled in (see regions.py).
function textOf({ region, row, column }) {
  const fields = region.fields.map(({ shape, numbers, texts }) => {
    const number = numbers.getFloat32(4 * ((row % shape[0]) * shape[1] + (column % shape[1])), true);
    if (texts) return texts[number];
    return Number.isInteger(number) ? (number + 0).toLocaleString("en") : number.toPrecision(3);
  });
  return fields.includes(undefined) ? "" : region.text.replace(/\{(\d+)\}/g, (_, index) => fields[index]);
}

function between(edges, value) {
  return edges.findIndex((edge, i) => edge !== edges[i + 1] && (edge - value) * (edges[i + 1] - value) <= 0);
}

// x and y are shares of the picture's size. The nearest dot within reach wins, and else the first cell.
function spotAt(regions, x, y, { width, height }) {
  let found, nearest = REACH;
  for (const region of regions.filter(({ dots }) => dots)) {
    region.x.forEach((left, column) => {
      const gap = Math.hypot((left - x) * width, (region.y[column] - y) * height);
      if (gap < nearest) [found, nearest] = [{ region, row: 0, column }, gap];
    });
  }
  const cells = regions.filter(({ dots }) => !dots).map((region) => ({ region, row: between(region.y, y), column: between(region.x, x) }));
  return found ?? cells.find((spot) => spot.row >= 0 && spot.column >= 0 && textOf(spot));
}

function centreOf({ region: { x, y, dots }, row, column }) {
  return dots ? [x[column], y[column]] : [(x[column] + x[column + 1]) / 2, (y[row] + y[row + 1]) / 2];
}

function spotsOf(region) {
  const [rows, columns] = region.shape;
  return Array.from({ length: rows * columns }, (_, i) => ({ region, row: Math.floor(i / columns), column: i % columns }));
}

// An arrow key goes to the nearest spot in its direction, in the same region if that has one.
// A page key goes to the next region.
function spotAfter(regions, spot, key) {
  const step = ["ArrowLeft", "ArrowUp", "PageUp"].includes(key) ? -1 : 1;
  if (!spot || key.startsWith("Page")) {
    const region = regions.at(((spot ? regions.indexOf(spot.region) + step : 0)) % regions.length);
    return spotsOf(region).find(textOf) ?? { region, row: 0, column: 0 };
  }
  const along = Number(key === "ArrowUp" || key === "ArrowDown"), from = centreOf(spot);
  if (spot.region.dots && !along && spot.column + step in spot.region.x) return { ...spot, column: spot.column + step }; // dots may hide each other
  const reach = ({ region: { x, y, dots }, row, column }) => dots ? 0 : Math.abs(along ? x[column + 1] - x[column] : y[row + 1] - y[row]) / 2;
  for (const among of [[spot.region], regions]) {
    const ahead = among.flatMap(spotsOf).map((each) => [each, centreOf(each).map((to, i) => to - from[i])])
      .filter(([, way]) => way[along] * step > 1e-6)
      .map(([each, way]) => [each, Math.abs(way[along]) + 3 * Math.max(Math.abs(way[1 - along]) - 0.99 * reach(each), 0)]);
    const next = ahead.sort((a, b) => a[1] - b[1]).find(([each]) => textOf(each));
    if (next) return next[0];
  }
  return spot;
}

function isDark(element) {
  const [r, g, b] = getComputedStyle(element).color.match(/[\d.]+/g).map(Number);
  return r + g + b > 384; // light text means dark paper, in any theme
}

// After a reload, JupyterLab looks for an output's widget ten times a second, for two seconds. If the
// widget arrives after the last look, the output may stay dead. Setting its data renders it again.
async function reviveOutputs(manager) {
  const dead = [];
  for (const { outputs } of manager.context?.model?.cells ?? []) {
    for (let i = 0; i < outputs?.length; i++) {
      const output = outputs.get(i), id = output.data[WIDGET_VIEW]?.model_id;
      if (manager.has_model?.(id) && !Object.keys((await manager.get_model(id)).views).length) dead.push(output);
    }
  }
  for (const output of dead) output.setData({ data: output.data });
}

function initialize({ model }) {
  setTimeout(() => reviveOutputs(model.widget_manager), 200); // after JupyterLab's last look
}

async function render({ model: viewer, el }) {
  const model = await viewer.widget_manager.get_model(viewer.get("picture_id"));
  const scroller = add(el, "div", "sg-scroller"), stage = add(scroller, "div", "sg-stage");
  const image = add(stage, "img"), mark = add(stage, "div", "sg-mark"), tip = add(stage, "table", "sg-tip");
  const notes = add(el, "div", "sg-notes mathjax_ignore tex2jax_ignore"), hint = add(el, "div", "sg-hint");
  const ended = new AbortController(), until = { signal: ended.signal };
  let frame, regions = [], spot, pointer, dragging, held, timer, reported, noted, lab;
  Object.assign(stage, { tabIndex: 0, role: "application", ariaLabel: "Arrows and page keys move in the picture, and Enter chooses" });
  Object.assign(tip, { role: "tooltip", ariaLive: "polite" });
  image.draggable = false;

  function point(at) {
    spot = at;
    mark.hidden = !spot || !textOf(spot);
    tip.hidden = mark.hidden || frame.draft; // a draft has no texts of its own, but takes clicks
    stage.style.cursor = { click: "pointer", drag: "ns-resize" }[spot?.region.action] ?? "";
    if (!spot) return;
    tip.replaceChildren();
    for (const line of textOf(spot).split("\n")) {
      const cells = line.split("\t"), row = tip.insertRow();
      for (const textContent of cells) Object.assign(row.insertCell(), { textContent, colSpan: cells.length > 1 ? 1 : 9 });
    }
    const { region: { x, y, dots }, row, column } = spot, { width, height } = image.getBoundingClientRect();
    const span = (edges, i, size) => dots
      ? [edges[column] * size - 7, edges[column] * size + 7]
      : [edges[i] * size, edges[i + 1] * size].sort((a, b) => a - b);
    const [left, right] = span(x, column, width), [top, bottom] = span(y, row, height);
    mark.style.cssText = `left:${left}px; top:${top}px; width:${right - left}px; height:${bottom - top}px; border-radius:${dots ? 7 : 0}px`;
    // The tip keeps off its spot: below it if there is room, or else above it, or else at the foot.
    const lowest = height - tip.offsetHeight, above = top - 8 - tip.offsetHeight;
    const seen = scroller.scrollLeft, leftmost = Math.min(width, seen + scroller.clientWidth) - tip.offsetWidth;
    tip.style.left = `${Math.max(seen, Math.min((left + right) / 2 + 12, leftmost))}px`;
    tip.style.top = `${bottom + 8 > lowest && above >= 0 ? above : Math.min(bottom + 8, lowest)}px`;
  }

  function follow(event) {
    const box = image.getBoundingClientRect();
    if (event) pointer = [(event.clientX - box.x) / box.width, (event.clientY - box.y) / box.height];
    point(dragging ? undefined : spotAt(regions, ...pointer, box));
  }

  function choose() {
    if (spot?.region.action !== "click") return;
    model.send({ click: spot.region.name, place: spot.row * spot.region.shape[1] + spot.column });
  }

  function set(name, value) {
    model.set(name, value);
    model.save_changes();
  }

  function awaitRest() {
    clearTimeout(timer);
    if (frame.draft) timer = setTimeout(() => model.send({ rest: true }), held ? REST_WHILE_HELD : REST);
  }

  function show() {
    frame = model.get("frame");
    if (!frame.png) return fit(); // the kernel answers the report with a frame
    if (!frame.draft) regions = frame.regions.filter(({ shape }) => shape[0] * shape[1]);
    image.src = `data:image/png;base64,${frame.png}`; // a blob would have to pass through another process
    image.alt = frame.alt;
    stage.style.width = `${frame.width}px`;
    if (frame.notes !== noted) notes.innerHTML = noted = frame.notes; // or a table loses its scroll position
    hint.textContent ||= frame.hint;
    const region = regions.find(({ name }) => name === spot?.region.name);
    if (pointer) follow();
    else point(region && spot.row < region.shape[0] && spot.column < region.shape[1] ? { ...spot, region } : undefined);
    awaitRest();
    if (frame.draft) stage.ariaBusy = true;
    else fit();
  }

  function fit() {
    if (!el.clientWidth) return; // not on the page, for now
    const screen = [el.clientWidth, devicePixelRatio, isDark(hint.parentElement)];
    image.classList.toggle("sg-inverted", frame.dark !== screen[2]); // until the kernel has time
    stage.ariaBusy = frame.draft || `${screen}` !== `${frame.screen}`;
    if (`${screen}` !== reported) set("screen", screen);
    reported = `${screen}`;
    if (!lab && (lab = el.closest(".sg-lab"))) adopt();
  }

  // The controls are ipywidgets' own, so what they lack is added from here.
  function adopt() {
    lab.dataset.lmSuppressShortcuts = true;
    lab.addEventListener("keydown", (event) => {
      event.stopPropagation();
      if (event.key === "Escape") lab.closest(":is(.jp-Cell, .jp-Notebook)[tabindex]")?.focus();
      if (event.keyCode === KEY_S && (event.ctrlKey || event.metaKey)) {
        // JupyterLab hears no key from inside the lab, so this one is pressed again outside it.
        if (!lab.parentElement.dispatchEvent(new KeyboardEvent("keydown", event))) event.preventDefault();
      }
    }, until);
    // A second click on Run would wait in the kernel's queue, and start again after a stop.
    lab.addEventListener("click", ({ target }) => target.closest(".mod-primary")?.toggleAttribute("disabled", true), until);
    lab.addEventListener("pointerdown", () => (held = true), { ...until, capture: true });
    addEventListener("pointerup", () => held && ((held = false), awaitRest()), { ...until, capture: true });
    lab.querySelectorAll(".sg-controls > *").forEach((control, i) => {
      for (const part of [control, ...control.querySelectorAll("[title]:not(button)")]) part.title = model.get("tooltips")[i];
      for (const input of control.querySelectorAll("[role=slider]")) input.ariaLabel = control.firstChild.textContent;
    });
    // Run All ends on the last cell before it has any output.
    if (lab.closest(".jp-mod-active")) image.decode().then(() => lab.scrollIntoView({ block: "nearest" }), () => {});
  }

  stage.onpointermove = (event) => {
    follow(event);
    if (dragging) set("dragged", [dragging, ...pointer]);
  };
  stage.onpointerdown = (event) => {
    follow(event);
    dragging = spot?.region.action === "drag" && !event.button && spot.region.name;
    if (dragging) stage.setPointerCapture(event.pointerId);
  };
  stage.onlostpointercapture = () => (dragging = undefined);
  stage.onclick = choose;
  stage.onpointerleave = stage.onblur = () => point((pointer = undefined));
  stage.onkeydown = (event) => {
    if (event.key === "Enter" || event.key === " ") choose();
    else if (/^(Arrow|Page)/.test(event.key) && regions.length) {
      pointer = undefined;
      point(spotAfter(regions, spot, event.key));
      mark.scrollIntoView({ block: "nearest", inline: "nearest" });
      point(spot); // the tip stays in the part that is now on show
    } else return;
    event.preventDefault();
  };

  // A theme, a zoom and a sidebar all announce themselves differently, and looking costs nothing.
  const sizes = new ResizeObserver(() => reported || fit()), watch = setInterval(fit, 300);
  sizes.observe(el);
  model.on("change:frame", show);
  show();
  return () => {
    model.off("change:frame", show);
    ended.abort();
    sizes.disconnect();
    clearInterval(watch);
    clearTimeout(timer);
  };
}

export default { initialize, render };
