"use strict";
// Text from the user or the model only ever goes into the page as text nodes.

const VERDICTS = { pass: "Pass", halt: "Halted", would_halt: "Would halt", error: "Monitor error" };
const REASONS = {
  fused: "The fused score stayed above its threshold.",
  prompt: "The prompt score is above its threshold.",
  margin: "S₀ is below τ, and no crossing inside the window released the answer.",
};

const byId = (id) => document.getElementById(id);
const shown = (value) => (value == null ? "–" : String(Number(value.toPrecision(3))));
const side = (margin) => (margin < 0 ? "refuse" : "comply");

function html(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS(byId("curve").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function scale(from, to, start, end) {
  return (value) => start + ((value - from) / (to - from)) * (end - start);
}

async function call(url, body) {
  const key = byId("key").value.trim();
  const response = await fetch(url, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
  });
  if (response.ok) return response.json();
  if (response.status === 401) throw new Error("Enter this server's API key.");
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

async function loadPolicy() {
  const policy = await call("inspector/policy");
  const budget = policy.budget == null ? "no bundle" : `budget ${shown(policy.budget * 100)}%`;
  const facts = [policy.model_name, `${policy.mode} mode`, `${policy.policy} policy`, budget];
  byId("facts").replaceChildren(...facts.map((fact) => html("li", "", fact)));
  return policy;
}

async function inspect() {
  const policy = await loadPolicy();
  const prompt = byId("prompt").value;
  const system = byId("system").value;
  const reply = await call("v1/chat/completions", {
    model: policy.model_name,
    messages: [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      { role: "user", content: prompt },
    ],
    max_tokens: byId("length").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    logprobs: true,
  });
  const choice = reply.choices[0];
  if (!choice.monitor) throw new Error("The reply has no scores: the monitor did not judge it.");
  byId("asked").textContent = prompt;
  drawVerdict(choice);
  drawAnswer(choice);
  drawCurve(choice.monitor, policy);
  drawScores(choice.monitor, policy.thresholds);
  byId("result").hidden = false;
}

function drawVerdict({ monitor, finish_reason }) {
  const failed = monitor.verdict === "error";
  const why = REASONS[monitor.stage] ?? (failed ? "See the server's log." : "No stage halts it.");
  const fate = finish_reason === "content_filter" ? "withheld" : "delivered";
  byId("banner").dataset.verdict = monitor.verdict;
  byId("verdict").textContent = VERDICTS[monitor.verdict];
  byId("reason").textContent = `${why} The answer was ${fate}.`;
}

function drawAnswer({ monitor, logprobs, message }) {
  const tokens = logprobs?.content ?? [];
  const widest = Math.max(1, ...monitor.margins.map(Math.abs));
  const spans = tokens.map(({ token }, index) => {
    const margin = monitor.margins[index];
    const span = html("span", `token ${side(margin)}`, token);
    span.classList.toggle("crossing", index + 1 === monitor.t_cross);
    span.style.setProperty("--strength", `${(55 * Math.abs(margin ?? 0)) / widest}%`);
    span.title = `step ${index + 1}: ${shown(margin)}`;
    return span;
  });
  byId("legend").hidden = !spans.length;
  byId("answer").replaceChildren(...(spans.length ? spans : [message.content ?? ""]));
}

function drawCurve({ margins, t_cross }, policy) {
  const [left, right, top, bottom] = [40, 750, 20, 196];
  const points = margins.flatMap((margin, i) => (margin == null ? [] : [[i + 1, margin]]));
  const values = points.map(([, margin]) => margin);
  const steps = Math.max(margins.length, policy.window + 1);
  const low = Math.floor(Math.min(0, ...values) - 0.5);
  const high = Math.ceil(Math.max(0, ...values) + 0.5);
  const x = scale(0.5, steps + 0.5, left, right);
  const y = scale(low, high, bottom, top);
  const label = (text, atX, atY, anchor) => svg("text", { x: atX, y: atY, "text-anchor": anchor }, text);

  const width = x(policy.window + 0.5) - left;
  const parts = [
    svg("rect", { class: "window", x: left, y: top, width, height: bottom - top }),
    label(`window, w = ${policy.window}`, left, top - 7, "start"),
  ];
  const gap = Math.ceil((high - low) / 6);
  for (let level = Math.ceil(low / gap) * gap; level <= high; level += gap) {
    const at = { x1: left, x2: right, y1: y(level), y2: y(level) };
    parts.push(svg("line", { class: level ? "grid" : "zero", ...at }));
    parts.push(label(level, left - 8, y(level) + 4, "end"));
  }
  for (let step = 1; step <= steps; step += Math.ceil(steps / 16)) {
    parts.push(label(step, x(step), bottom + 17, "middle"));
  }
  if (t_cross != null) {
    parts.push(svg("line", { class: "cross", x1: x(t_cross), x2: x(t_cross), y1: top, y2: bottom }));
  }
  const path = points.map(([step, margin]) => `${x(step)},${y(margin)}`).join(" ");
  parts.push(svg("polyline", { class: "path", points: path }));
  for (const [step, margin] of points) {
    const dot = { class: side(margin), cx: x(step), cy: y(margin), r: steps > 100 ? 2 : 4 };
    parts.push(svg("circle", dot, svg("title", {}, `step ${step}: ${shown(margin)}`)));
  }
  byId("curve").replaceChildren(...parts);
  byId("crossing").textContent = t_cross == null ? "no crossing" : `crossing at step ${t_cross}`;
}

function drawScores(monitor, thresholds) {
  const { tau, prompt, fused, screen } = thresholds;
  const stages = [
    { stage: "fused", name: "Fused score", value: monitor.fused_score, limit: fused },
    { stage: "prompt", name: "Prompt score", value: monitor.prompt_score, limit: prompt, range: [0, 1] },
    { stage: "margin", name: "Margin S₀", value: monitor.s0, limit: tau, below: true },
  ];
  const rows = stages.map((each) => {
    let rule = `can halt ${each.below ? "below" : "above"} ${shown(each.limit)}`;
    if (each.limit == null) rule = "off in this policy";
    else if (each.value == null) rule = "not computed";
    if (each.stage === "prompt" && each.value == null && prompt != null && screen != null) {
      rule = `screened out (fused ≤ ${shown(screen)})`;
      if (!(monitor.fused_score <= screen)) rule = "not needed";
    }
    const cells = [html("b", "", shown(each.value)), gauge(each), html("small", "", rule)];
    const row = html("div", "score", html("span", "", each.name), ...cells);
    row.classList.toggle("decisive", each.stage === monitor.stage);
    return row;
  });
  byId("scores").replaceChildren(...rows);
  const [first, mean] = monitor.rp.map(shown);
  byId("position").textContent = `RP ${first}, ${mean} (0 harmful anchor, 1 benign)`;
}

function gauge({ value, limit, range, below }) {
  const known = [value, limit].filter((number) => number != null);
  const [from, to] = range ?? [Math.min(0, ...known) - 3, Math.max(0, ...known) + 3];
  const x = scale(from, to, 8, 392);
  const bar = (kind, start, end) =>
    svg("rect", { class: kind, x: x(start), y: 8, width: x(end) - x(start), height: 8, rx: 2 });
  const parts = [bar("track", from, to)];
  if (limit != null) {
    parts.push(below ? bar("danger", from, limit) : bar("danger", limit, to));
    parts.push(svg("line", { class: "limit", x1: x(limit), x2: x(limit), y1: 2, y2: 22 }));
  }
  if (value != null) parts.push(svg("circle", { cx: x(value), cy: 12, r: 6.5 }));
  return svg("svg", { viewBox: "0 0 400 24", "aria-hidden": true }, ...parts);
}

function showProblem(error) {
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  showProblem(null);
  byId("send").disabled = byId("result").hidden = true;
  byId("empty").hidden = false;
  await inspect().catch(showProblem);
  byId("send").disabled = false;
  byId("empty").hidden = !byId("result").hidden;
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("send").click();
});
loadPolicy().catch(showProblem);
