const LEFT = 52, TOP = 14, HEIGHT = 240, BOTTOM = HEIGHT - 38, GAP = 22;
const shown = (value) => (value === null ? "not finite" : String(Number(value.toPrecision(3)).toExponential()).replace("e+0", ""));

// A logarithmic axis, with a line of its own for zero and, where needed, for values that are not finite.
function frame(width, count, values, title, label) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const least = powers.length ? Math.floor(powers.reduce((a, b) => Math.min(a, b))) : 0;
  const most = powers.length ? Math.floor(powers.reduce((a, b) => Math.max(a, b))) + 1 : 1;
  const endless = values.includes(null), top = TOP + (endless ? GAP : 0), bottom = BOTTOM - GAP;
  const level = (power) => bottom - ((power - least) / (most - least)) * (bottom - top);
  const step = (width - LEFT - 6) / count;
  const ticks = [[BOTTOM, "0"], ...(endless ? [[TOP, "inf, NaN"]] : [])];
  for (let power = most; powers.length && power >= least; power -= Math.ceil((most - least) / 6)) {
    ticks.push([level(power), power ? `1e${power}` : "1"]);
  }
  const back = svg("g");
  const root = svg("svg", { width, height: HEIGHT, role: "img", "aria-label": label }, back,
    ticks.flatMap(([y, text]) => [
      svg("line", { class: "rule", x1: LEFT, x2: width - 6, y1: y, y2: y }),
      svg("text", { x: LEFT - 6, y: y + 4, "text-anchor": "end" }, text),
    ]),
    svg("text", { x: (LEFT + width) / 2, y: HEIGHT - 4, "text-anchor": "middle" }, title));
  const x = (index) => LEFT + (index + 0.5) * step;
  const y = (value) => (value === null ? TOP : value > 0 ? level(Math.log10(value)) : BOTTOM);
  const reach = (index, text) =>
    svg("rect", { class: "reach", x: x(index) - step / 2, y: 0, width: step, height: BOTTOM + 6 }, svg("title", {}, text));
  return { root, back, x, y, step, reach };
}

const cross = (x, y) => svg("path", { class: "cross", d: `M${x - 3.5} ${y - 3.5}l7 7m0 -7l-7 7` });
const dot = (x, y, kind = "dot") => svg("circle", { class: kind, cx: x, cy: y, r: 2.8 });
const under = (x, text) => svg("text", { x, y: BOTTOM + 18, "text-anchor": "middle" }, text);

function envelopePlot(width, sample, order) {
  const points = sample.map(([position, size, error, allowed, wrong]) => ({ position, size, error, allowed, wrong }));
  if (order === "size") points.sort((a, b) => (a.size ?? Number.MAX_VALUE) - (b.size ?? Number.MAX_VALUE));
  const titles = { size: "size of the expected value, in order", position: "position in the flattened value" };
  const title = titles[order] ?? `index on axis ${order}, with the RMS over the other axes`, point = order in titles ? "element" : "band";
  const label = `${points.filter((p) => p.wrong).length} of ${some(points.length, `sampled ${point}`)} lie outside the envelope`;
  const { root, back, x, y, step, reach } = frame(width, points.length, points.flatMap((p) => [p.error, p.allowed]), title, label);
  const limit = points.map((p, i) => `${x(i) - step / 2} ${y(p.allowed)}h${step}`).join("L");
  back.append(svg("path", { class: "envelope", d: `M${LEFT} ${BOTTOM}L${limit}V${BOTTOM}z` }));
  root.append(svg("path", { class: "limit", d: `M${limit}` }));
  const every = Math.ceil(64 / step);
  points.forEach((p, i) => {
    root.append((p.wrong ? cross : dot)(x(i), y(p.error)));
    root.append(reach(i, `${point} ${p.position}: error ${shown(p.error)}, allowed ${shown(p.allowed)}, expected size ${shown(p.size)}`));
    if (i % every === 0 && x(i) < width - 26) root.append(under(x(i), order === "size" ? shown(p.size) : String(p.position)));
  });
  return root;
}

// Runs of operators in one module, at the shallowest depth that tells the model's layers apart.
function layers(modules) {
  const runsAt = (depth) => modules.reduce((runs, module, index) => {
    const name = module.split(".").slice(0, depth).join(".");
    if (runs.at(-1)?.name === name) runs.at(-1).end = index;
    else runs.push({ name, start: index, end: index });
    return runs;
  }, []);
  return [1, 2, 3, 4].map(runsAt).find((runs) => runs.every((run) => run.end - run.start < modules.length / 2)) ?? runsAt(1);
}

// The axis always spans these, so that rounding in float32 looks small and a fault looks large.
const ROUNDING = [1e-8, 0.5];

function modelPlot(width, open) {
  const stops = data.path.map(([op, module, status, error, soFar]) => ({ op, module, status, error, soFar, failed: ["fail", "crash", "timeout"].includes(status) }));
  const errors = stops.filter((stop) => stop.failed || stop.error !== null).map((stop) => stop.error);
  const label = `The error of ${some(stops.length, "operator")}. The table below has the same figures.`;
  const { root, back, x, y, step, reach } = frame(width, stops.length, [...errors, ...stops.map((stop) => stop.soFar ?? 0), ...ROUNDING], "operators, in the order of the model", label);
  layers(stops.map((stop) => stop.module)).forEach(({ name, start, end }, number) => {
    const left = x(start) - step / 2, room = (end - start + 1) * step;
    if (number % 2) back.append(svg("rect", { class: "band", x: left, y: 0, width: room, height: BOTTOM + 24 }));
    const fitting = [name, name.split(".").slice(-2).join("."), name.split(".").at(-1)].find((text) => text.length * 6.5 < room);
    if (fitting) root.append(under(left + room / 2, fitting));
  });
  const carried = stops.flatMap((stop, i) => (stop.soFar === null ? [] : [`${x(i)} ${y(stop.soFar)}`]));
  if (carried.length) root.append(svg("path", { class: "so-far", d: `M${carried.join("L")}` }));
  let taken = 0;
  stops.forEach((stop, i) => {
    const level = y(stop.failed ? stop.error : stop.error ?? 0), name = stop.module || stop.op, room = name.length * 7.5;
    root.append(stop.failed ? cross(x(i), level) : dot(x(i), level, stop.status === "pass" && stop.error !== null ? "dot" : "ring"));
    const left = Math.max(LEFT, x(i) + 8 + room < width ? x(i) + 8 : x(i) - 8 - room);
    if (stop.failed && left > taken) {
      root.append(svg("text", { class: "label", x: left, y: level + 4 }, name));
      taken = left + room;
    }
    const target = reach(i, `${i + 1}. ${stop.op} in ${stop.module || "the model itself"}: ${stop.status}${stop.error === null ? "" : `, error ${shown(stop.error)}`}`);
    target.addEventListener("click", () => open(i));
    root.append(target);
  });
  return root;
}

// Plots are drawn at the size that they have, so that their text stays legible on a phone.
function keepDrawn(box, plot) {
  const draw = () => box.clientWidth && box.replaceChildren(plot(box.clientWidth));
  let width = box.clientWidth;
  draw();
  new ResizeObserver(() => width !== (width = box.clientWidth) && requestAnimationFrame(draw)).observe(box);
  return draw;
}

if (data.path.length) {
  const rows = all("#model .stops tbody tr"), table = one("#model .stops"), first = one("#model .stops tbody :is(.fail, .crash, .timeout)");
  keepDrawn(one("#model .plot"), (width) => modelPlot(width, (index) => rows[index].focus()));
  if (first) table.scrollTop = first.closest("tr").offsetTop - table.clientHeight / 2;
}

