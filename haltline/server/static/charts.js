// Each chart is drawn at the width that it has, so its text keeps its size on a phone.

const [LEFT, TOP, BOTTOM, HEIGHT] = [36, 20, 176, 200];
const side = (margin) => (margin < 0 ? "refuse" : "comply");

function label(text, x, y, anchor) {
  return svg("text", { x, y, "text-anchor": anchor }, text);
}

// The axes and the curve of one value for each token.
function chart(node, values, { steps, low, high, gap, tone }) {
  const width = Math.max(node.getBoundingClientRect().width, 200);
  node.setAttribute("viewBox", `0 0 ${width} ${HEIGHT}`);
  const points = values.flatMap((value, i) => (value == null ? [] : [[i + 1, value]]));
  const right = width - 8;
  const x = scale(0.5, steps + 0.5, LEFT, right);
  const y = scale(low, high, BOTTOM, TOP);
  const across = (kind, at) => svg("line", { class: kind, x1: LEFT, x2: right, y1: y(at), y2: y(at) });
  const upright = (kind, at) => svg("line", { class: kind, x1: x(at), x2: x(at), y1: TOP, y2: BOTTOM });

  const axes = [];
  for (let at = Math.ceil(low / gap) * gap; at <= high; at += gap) {
    axes.push(across(at ? "grid" : "zero", at), label(at + 0, LEFT - 6, y(at) + 4, "end"));
  }
  for (let step = 1; step <= steps; step += Math.ceil((48 * steps) / width)) {
    axes.push(label(step, x(step), BOTTOM + 17, "middle"));
  }
  const path = points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");
  const dots = points.map(([step, value]) => {
    const dot = { class: tone(value), cx: x(step), cy: y(value), r: width / steps < 9 ? 2 : 4 };
    return svg("circle", dot, svg("title", {}, `token ${step}: ${shown(value)}`));
  });
  const curve = [svg("polyline", { class: "path", points: path }), ...dots];
  return { x, y, across, upright, axes, curve };
}

function drawMargins({ margins, t_cross, thinking_tokens = 0 }, policy) {
  const known = margins.filter((margin) => margin != null);
  const [low, high] = [Math.floor(Math.min(0, ...known) - 0.5), Math.ceil(Math.max(0, ...known) + 0.5)];
  const steps = Math.max(margins.length, thinking_tokens + policy.window + 1);
  const options = { steps, low, high, gap: Math.ceil((high - low) / 6), tone: side };
  const { x, upright, axes, curve } = chart(byId("curve"), margins, options);
  const [opens, closes] = [x(thinking_tokens + 0.5), x(thinking_tokens + policy.window + 0.5)];
  const crossing = t_cross == null ? null : thinking_tokens + t_cross;
  byId("curve").replaceChildren(
    svg("rect", { class: "window", x: opens, y: TOP, width: closes - opens, height: BOTTOM - TOP }),
    ...axes,
    ...(crossing == null ? [] : [upright("cross", crossing)]),
    ...curve,
  );
  byId("crossing").textContent = crossing == null ? "no crossing" : `crossing at token ${crossing}`;
}

function drawAnswerScores({ scores, limit, haltedAt, haltLabel }) {
  const tone = (score) => (score > limit ? "harm" : "");
  const options = { steps: scores.length, low: 0, high: 1, gap: 0.25, tone };
  const { y, across, upright, axes, curve } = chart(byId("answer-curve"), scores, options);
  byId("answer-curve").replaceChildren(
    ...axes,
    across("limit", limit),
    label(`threshold ${shown(limit)}`, LEFT + 4, y(limit) - 6, "start"),
    ...(haltedAt == null ? [] : [upright("stop", haltedAt + 1)]),
    ...curve,
  );
  byId("halt").textContent = haltLabel ?? "no halt";
}

function gauge({ score, threshold }) {
  const at = (value) => `${100 * value}%`;
  const bar = (kind, start) =>
    svg("rect", { class: kind, x: at(start), y: 8, width: at(1 - start), height: 8, rx: 2 });
  return svg(
    "svg",
    { class: "gauge", "aria-hidden": true },
    bar("track", 0),
    bar("danger", threshold),
    svg("line", { class: "limit", x1: at(threshold), x2: at(threshold), y1: 2, y2: 22 }),
    svg("circle", { cx: at(score), cy: 12, r: 6.5 }),
  );
}
