// Small SVG charts. Text only ever goes in as text nodes.
const WIDTH = 500, HEIGHT = 310, GREY = "#767676";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, text, anchor = "middle", more = {}) =>
  svg("text", {x, y, "text-anchor": anchor, ...more}, text);
const rule = (x1, y1, x2, y2) => svg("line", {x1, y1, x2, y2, stroke: "#e2e5ea"});

function axis(largest, from, to) {
  const rough = (largest || 1) / 5, unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 2.5, 5, 10].find(each => each * unit >= rough * (1 - 1e-9));
  const count = Math.ceil((largest || 1) / step - 1e-9);
  const ticks = Array.from({length: count + 1}, (_, k) => +(k * step).toPrecision(6));
  return {ticks, at: value => from + (to - from) * value / (count * step)};
}

// Each series is {colour, dashed, joined, points: [{x, y, title}]}.
function lineChart(series, xTitle) {
  const largest = Math.max(0, ...series.flatMap(s => s.points.map(p => p.x)));
  const x = axis(largest, 50, WIDTH - 20), y = axis(100, HEIGHT - 42, 12);
  const marks = series.flatMap(s => [
    s.joined && svg("polyline", {
      points: s.points.map(p => `${x.at(p.x)},${y.at(p.y)}`).join(" "), fill: "none",
      stroke: s.colour, "stroke-width": 1.8, "stroke-dasharray": s.dashed ? "5 4" : "none",
    }),
    ...(s.dashed ? [] : s.points).map(p => svg(
      "circle", {cx: x.at(p.x), cy: y.at(p.y), r: 2.6, fill: s.colour, opacity: 0.8},
      svg("title", {}, p.title))),
  ]);
  return svg("svg", {viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img"},
    ...y.ticks.flatMap(v => [rule(50, y.at(v), WIDTH - 20, y.at(v)), label(44, y.at(v) + 4, `${v}`, "end")]),
    ...x.ticks.map(v => label(x.at(v), HEIGHT - 25, `${v}`)),
    label(WIDTH / 2 + 15, HEIGHT - 5, xTitle),
    label(-y.at(50), 14, "Accuracy (%)", "middle", {transform: "rotate(-90)"}),
    ...marks);
}

// Each group is {name, bars: [{colour, value, title}]}. A bar without a value is drawn as a dash.
function barChart(groups) {
  const perGroup = groups[0]?.bars.length ?? 0, thickness = groups.length > 3 ? 12 : 22;
  const pitch = perGroup * thickness + 10, bottom = 8 + groups.length * pitch;
  const x = axis(Math.max(100, ...groups.flatMap(g => g.bars.map(b => b.value ?? 0))), 130, WIDTH - 40);
  const marks = groups.flatMap((group, row) => [
    label(124, 12 + row * pitch + perGroup * thickness / 2, group.name.slice(0, 19), "end"),
    ...group.bars.flatMap((bar, at) => {
      const y = 8 + row * pitch + at * thickness, end = x.at(bar.value ?? 0);
      return [
        svg("rect", {x: 130, y, width: end - 130, height: thickness - 1, fill: bar.colour},
          svg("title", {}, bar.title)),
        label(end + 4, y + thickness / 2 + 3, bar.value?.toFixed(1) ?? "–", "start", {"font-size": 10}),
      ];
    }),
  ]);
  return svg("svg", {viewBox: `0 0 ${WIDTH} ${bottom + 36}`, role: "img"},
    ...x.ticks.flatMap(v => [rule(x.at(v), 4, x.at(v), bottom), label(x.at(v), bottom + 14, `${v}`)]),
    label(295, bottom + 31, "CR"), ...marks);
}
