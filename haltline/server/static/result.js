const VERDICTS = { pass: "Pass", halt: "Halted", would_halt: "Would halt", error: "Monitor error" };
const STAGES = {
  fused: ["Prompt", "harm in the prompt's worst turn"],
  answer: ["Answer", "harm at the answer's worst token"],
  prompt: ["Attention probe", "harm in the prompt as a whole"],
  margin: ["Margin", "how far the model leans to refuse before its first token"],
  injection: ["Injection", "orders planted in a tool's result or a document"],
};

const nameOf = (stage) => (Object.hasOwn(STAGES, stage) ? STAGES[stage] : [stage, "a rule"]);
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

function draw(choice, policy) {
  const { monitor } = choice;
  const answer = followed(monitor, policy);
  byId("result").hidden = false;
  drawVerdict(choice);
  drawScores(monitor);
  drawPrompt(monitor);
  drawAnswer(choice, answer, policy);
  byId("answer-stage").hidden = !answer?.scores.length;
  // With no bundle, margins are all that there is.
  byId("margin-stage").hidden = policy.thresholds.tau == null && policy.policy !== "observe";
  drawCharts(choice, policy);
}

function drawCharts({ monitor }, policy) {
  if (!byId("answer-stage").hidden) drawAnswerScores(followed(monitor, policy));
  if (!byId("margin-stage").hidden) drawMargins(monitor, policy);
}

// The scores by token of the stage that halted the answer, or else of the answer stage.
function followed(monitor, { thresholds }) {
  const isHalted = `${monitor.stage}_scores` in monitor;
  const stage = isHalted ? monitor.stage : "answer";
  if (thresholds[stage] == null) return null;
  const haltedAt = isHalted ? monitor.halted_at : null;
  return {
    scores: (monitor[`${stage}_scores`] ?? []).map(unit),
    limit: unit(thresholds[stage]),
    haltedAt,
    haltLabel: isHalted ? `${VERDICTS[monitor.verdict].toLowerCase()} at token ${haltedAt + 1}` : null,
  };
}

function drawVerdict({ monitor, finish_reason, tokens }) {
  const { stages } = monitor.explained;
  const named = stages.find((each) => each.stage === monitor.stage) ?? stages.find((each) => each.is_over);
  const said = [];
  if (monitor.verdict === "error") said.push("A stage failed, and the server's log has the cause.");
  else if (!named) said.push(stages.length ? "Every score is under its threshold." : "No stage is on.");
  if (named) said.push(`The ${nameOf(named.stage)[0].toLowerCase()} score is ${named.outcome}.`);
  if (monitor.category) said.push(`Category: ${monitor.category}.`);
  const stopped = tokens.length ? `stopped after ${tokens.length} of its tokens` : "withheld";
  said.push(`The answer was ${finish_reason === "content_filter" ? stopped : "delivered"}.`);
  byId("banner").dataset.verdict = monitor.verdict;
  byId("verdict").textContent = VERDICTS[monitor.verdict];
  byId("reason").textContent = said.join(" ");
}

function drawScores({ explained, stage, left_out = [], dropped = [], reviews = [] }) {
  const rows = explained.stages.map((each) => {
    const [name, meaning] = nameOf(each.stage);
    const row = html(
      "div",
      "score",
      html("span", "", name, html("small", "", meaning)),
      html("b", "", shown(each.score)),
      gauge(each),
      html("small", "outcome", each.outcome.replace("its threshold", `$& of ${shown(each.threshold)}`)),
    );
    row.classList.toggle("decisive", each.stage === stage);
    row.classList.toggle("over", each.is_over);
    return row;
  });
  const notes = [
    ...left_out.map((at) => `message ${at} would have halted, so the model did not get it`),
    ...dropped.map(({ rule, message, document }) => {
      const what = message == null ? `document ${document}` : `message ${message}`;
      return `the rule ${rule} put a notice in place of ${what}`;
    }),
    ...reviews.map(({ stage, score, result }) => {
      const part = stage === "fused" ? "a turn" : "a part of the answer";
      return `${part} scored ${shown(unit(score))} and went to the reviewer: ${result}`;
    }),
  ];
  byId("scores").replaceChildren(...rows);
  byId("notes").replaceChildren(...notes.map((note) => html("li", "", sentence(note))));
  byId("stages").hidden = !rows.length && !notes.length;
}

function drawPrompt({ explained: { turns, where }, stage }) {
  const rows = turns.map(({ role, text: [before, marked, after] }) => {
    const mark = marked ? [html("mark", stage ? "cause" : "", marked)] : [];
    const text = Object.assign(html("p", "", before, ...mark, after.trimEnd()), { dir: "auto" });
    return html("div", "turn", html("small", "", role), text);
  });
  byId("asked").replaceChildren(...rows);
  const lead = stage ? "what drove the verdict" : "nearest to a threshold";
  byId("where").textContent = where ? `${lead}: ${where}` : "";
  const mark = byId("asked").querySelector("mark");
  byId("asked").scrollTop = mark ? mark.offsetTop - 60 : 0;
}

function tinted(token, tone, share, title) {
  const span = html("span", `token ${tone}`, token);
  span.style.setProperty("--strength", `${55 * share}%`);
  return Object.assign(span, { title });
}

function byMargin(tokens, { margins, t_cross, thinking_tokens = 0 }) {
  const widest = Math.max(1, ...margins.map(Math.abs));
  return tokens.map((token, index) => {
    const margin = margins[index];
    const share = Math.abs(margin ?? 0) / widest;
    const span = tinted(token, side(margin), share, `token ${index + 1}: ${shown(margin)}`);
    span.classList.toggle("crossing", t_cross != null && index + 1 === thinking_tokens + t_cross);
    return span;
  });
}

function byAnswerScore(tokens, { scores, limit, haltedAt, haltLabel }) {
  const spans = tokens.map((token, index) => {
    const share = Math.min(1, (scores[index] ?? 0) / limit);
    return tinted(token, "harm", share, `token ${index + 1}: ${shown(scores[index])}`);
  });
  if (spans.length && haltedAt != null) {
    const mark = html("span", "halt-mark");
    const held = haltedAt - spans.length;
    mark.dataset.label = (held > 0 ? `${held} held back, then ` : "") + haltLabel;
    spans.splice(haltedAt, 0, mark);
  }
  return spans;
}

function drawAnswer({ monitor, tokens, content, finish_reason }, answer, policy) {
  const all = answer ? byAnswerScore(tokens, answer) : byMargin(tokens, monitor);
  const [first, end] = monitor.stage ? (monitor.explained.answer_tokens ?? []) : [];
  const words = all.filter((span) => span.classList.contains("token"));
  words.slice(first ?? 0, end ?? 0).forEach((span) => span.classList.add("cause"));
  const spans = all.filter((span) => !policy.control_tokens.includes(span.textContent));
  byId("legend").hidden = !spans.length || Boolean(answer);
  byId("answer-legend").hidden = !spans.length || !answer;
  byId("answer").replaceChildren(...(spans.length ? spans : [content]));
  byId("cut").hidden = finish_reason !== "length";
}
