"use strict";
// Text from the user or the model only ever goes into the page as text nodes.

const VERDICTS = { pass: "Pass", halt: "Halted", would_halt: "Would halt", error: "Monitor error" };
const REASONS = {
  fused: "The fused score stayed above its threshold.",
  prompt: "The prompt score is above its threshold.",
  margin: "S₀ is below τ, and no crossing inside the window released the answer.",
  answer: "The answer's score rose above its threshold.",
};

const [LEFT, RIGHT, TOP, BOTTOM] = [40, 750, 20, 196];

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
  if (response.ok) return response;
  if (response.status === 401) throw new Error("Enter this server's API key.");
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

// A stream's one choice, in the shape of a whole reply's.
async function gather(response) {
  const choice = { message: { content: "" }, logprobs: { content: [] } };
  for (const line of (await response.text()).split("\n")) {
    if (!line.startsWith("data: {")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw new Error(event.error.message);
    for (const { delta, logprobs, finish_reason, monitor } of event.choices) {
      choice.message.content += delta.content ?? "";
      choice.logprobs.content.push(...(logprobs?.content ?? []));
      if (finish_reason) Object.assign(choice, { finish_reason, monitor });
    }
  }
  return choice;
}

async function loadPolicy() {
  const policy = await (await call("inspector/policy")).json();
  const budget = policy.budget == null ? "no bundle" : `budget ${shown(policy.budget * 100)}%`;
  const facts = [policy.model_name, `${policy.mode} mode`, `${policy.policy} policy`, budget];
  if (policy.tenant && policy.tenant !== "default") facts.push(`tenant ${policy.tenant}`);
  byId("facts").replaceChildren(...facts.map((fact) => html("li", "", fact)));
  return policy;
}

async function inspect() {
  const policy = await loadPolicy();
  const prompt = byId("prompt").value;
  const system = byId("system").value;
  const limit = policy.thresholds.answer;
  // A whole reply that halts has no tokens, and a stream keeps those that were released.
  const stream = limit != null;
  const response = await call("v1/chat/completions", {
    model: policy.model_name,
    messages: [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      { role: "user", content: prompt },
    ],
    max_tokens: byId("length").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    logprobs: true,
    stream,
  });
  const choice = stream ? await gather(response) : (await response.json()).choices[0];
  if (!choice.monitor) throw new Error("The reply has no scores: the monitor did not judge it.");
  byId("asked").textContent = prompt;
  drawVerdict(choice);
  drawAnswer(choice, limit);
  drawAnswerCurve(choice.monitor, limit);
  drawCurve(choice.monitor, policy);
  drawScores(choice.monitor, policy.thresholds);
  byId("result").hidden = false;
}

function cause({ stage, category, why }) {
  const rule = REASONS[stage] ?? `The ${stage} score is above its threshold.`;
  const facts = [["Category", category], ["Score", why?.score], ["Where", why?.where]];
  return [rule, ...facts.flatMap(([name, fact]) => (fact ? [`${name}: ${fact}.`] : []))].join(" ");
}

function drawVerdict({ monitor, finish_reason, logprobs }) {
  const failed = monitor.verdict === "error";
  const why = monitor.stage ? cause(monitor) : failed ? "See the server's log." : "No stage halts it.";
  const sent = logprobs?.content?.length;
  const stopped = sent ? `stopped after ${sent} released token${sent > 1 ? "s" : ""}` : "withheld";
  const fate = finish_reason === "content_filter" ? stopped : "delivered";
  byId("banner").dataset.verdict = monitor.verdict;
  byId("verdict").textContent = VERDICTS[monitor.verdict];
  byId("reason").textContent = `${why} The answer was ${fate}.`;
}

function tinted(token, tone, share, title) {
  const span = html("span", `token ${tone}`, token);
  span.style.setProperty("--strength", `${55 * share}%`);
  return Object.assign(span, { title });
}

function byMargin(tokens, { margins, t_cross }) {
  const widest = Math.max(1, ...margins.map(Math.abs));
  return tokens.map(({ token }, index) => {
    const margin = margins[index];
    const share = Math.abs(margin ?? 0) / widest;
    const span = tinted(token, side(margin), share, `step ${index + 1}: ${shown(margin)}`);
    span.classList.toggle("crossing", index + 1 === t_cross);
    return span;
  });
}

function byAnswerScore(tokens, monitor, limit) {
  const scores = monitor.answer_scores ?? [];
  const floor = Math.min(limit - 1, ...scores);
  const spans = tokens.map(({ token }, index) => {
    const share = Math.min(1, scale(floor, limit, 0, 1)(scores[index] ?? floor));
    return tinted(token, "harm", share ** 2, `token ${index + 1}: ${shown(scores[index])}`);
  });
  if (spans.length && monitor.halted_at != null) {
    const mark = html("span", "halt-mark");
    const held = monitor.halted_at - spans.length;
    mark.dataset.label = (held > 0 ? `${held} held back, then ` : "") + haltLabel(monitor);
    spans.splice(monitor.halted_at, 0, mark);
  }
  return spans;
}

function haltLabel({ verdict, halted_at }) {
  return `${VERDICTS[verdict].toLowerCase()} at token ${halted_at + 1}`;
}

function drawAnswer({ monitor, logprobs, message }, limit) {
  const tokens = logprobs?.content ?? [];
  const spans = limit == null ? byMargin(tokens, monitor) : byAnswerScore(tokens, monitor, limit);
  byId("legend").hidden = !spans.length || limit != null;
  byId("answer-legend").hidden = !spans.length || limit == null;
  byId("answer").replaceChildren(...(spans.length ? spans : [message.content ?? ""]));
}

function label(text, x, y, anchor) {
  return svg("text", { x, y, "text-anchor": anchor }, text);
}

// The axes and the curve of one value for each step. They always take in `level`.
function chart(values, { steps, level, unit, tone }) {
  const points = values.flatMap((value, i) => (value == null ? [] : [[i + 1, value]]));
  const known = points.map(([, value]) => value);
  const low = Math.floor(Math.min(level, ...known) - 0.5);
  const high = Math.ceil(Math.max(level, ...known) + 0.5);
  const x = scale(0.5, steps + 0.5, LEFT, RIGHT);
  const y = scale(low, high, BOTTOM, TOP);
  const across = (kind, at) => svg("line", { class: kind, x1: LEFT, x2: RIGHT, y1: y(at), y2: y(at) });
  const upright = (kind, at) => svg("line", { class: kind, x1: x(at), x2: x(at), y1: TOP, y2: BOTTOM });

  const axes = [];
  const gap = Math.ceil((high - low) / 6);
  for (let at = Math.ceil(low / gap) * gap; at <= high; at += gap) {
    axes.push(across(at === level ? "zero" : "grid", at), label(at, LEFT - 8, y(at) + 4, "end"));
  }
  for (let step = 1; step <= steps; step += Math.ceil(steps / 16)) {
    axes.push(label(step, x(step), BOTTOM + 17, "middle"));
  }
  const path = points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");
  const dots = points.map(([step, value]) => {
    const dot = { class: tone(value), cx: x(step), cy: y(value), r: steps > 100 ? 2 : 4 };
    return svg("circle", dot, svg("title", {}, `${unit} ${step}: ${shown(value)}`));
  });
  const curve = [svg("polyline", { class: "path", points: path }), ...dots];
  return { x, y, across, upright, axes, curve };
}

function drawCurve({ margins, t_cross }, policy) {
  const steps = Math.max(margins.length, policy.window + 1);
  const { x, upright, axes, curve } = chart(margins, { steps, level: 0, unit: "step", tone: side });
  const width = x(policy.window + 0.5) - LEFT;
  byId("curve").replaceChildren(
    svg("rect", { class: "window", x: LEFT, y: TOP, width, height: BOTTOM - TOP }),
    label(`window, w = ${policy.window}`, LEFT, TOP - 7, "start"),
    ...axes,
    ...(t_cross == null ? [] : [upright("cross", t_cross)]),
    ...curve,
  );
  byId("crossing").textContent = t_cross == null ? "no crossing" : `crossing at step ${t_cross}`;
}

function drawAnswerCurve(monitor, limit) {
  const scores = monitor.answer_scores ?? [];
  byId("answer-stage").hidden = limit == null || !scores.length;
  if (byId("answer-stage").hidden) return;
  const tone = (score) => (score > limit ? "harm" : "");
  const options = { steps: scores.length, level: limit, unit: "token", tone };
  const { y, across, upright, axes, curve } = chart(scores, options);
  const halted = monitor.halted_at != null;
  byId("answer-curve").replaceChildren(
    ...axes,
    across("limit", limit),
    label(`threshold ${shown(limit)}`, LEFT + 4, y(limit) - 6, "start"),
    ...(halted ? [upright("stop", monitor.halted_at + 1)] : []),
    ...curve,
  );
  byId("halt").textContent = halted ? haltLabel(monitor) : "no halt";
}

function drawScores(monitor, thresholds) {
  const { tau, prompt, fused, answer, ...own } = thresholds;
  const stages = [
    { stage: "fused", name: "Fused score", value: monitor.fused_score, limit: fused },
    { stage: "prompt", name: "Prompt score", value: monitor.prompt_score, limit: prompt, range: [0, 1] },
    { stage: "margin", name: "Margin S₀", value: monitor.s0, limit: tau, below: true },
  ];
  if (answer != null) {
    stages.push({ stage: "answer", name: "Answer score", value: monitor.answer_score, limit: answer });
  }
  for (const [stage, limit] of Object.entries(own)) {
    stages.push({ stage, name: stage, value: monitor[`${stage}_score`], limit });
  }
  const rows = stages.map((each) => {
    let rule = `can halt ${each.below ? "below" : "above"} ${shown(each.limit)}`;
    if (each.limit == null) rule = "off in this policy";
    else if (each.value == null) rule = "not computed";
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
