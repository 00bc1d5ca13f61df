const ROLES = { system: "System prompt", user: "User", assistant: "Assistant", tool: "Tool result" };
// Of a line of the decision log, only these are the request's.
const LOGGED = ["messages", "tools", "tool_choice", "response_format", "chat_template_kwargs",
  "continue_final_message", "add_generation_prompt"];
const DROPPED = "The connection to the server was lost. Nothing can be said of the verdict.";

// What is on show: the reply's choice, and the policy that judged it.
let latest = null;

function addMessage(role, content = "") {
  const options = Object.entries(ROLES).map(([value, name]) => new Option(name, value));
  const select = Object.assign(html("select", "", ...options), { value: role, ariaLabel: "Role" });
  const text = Object.assign(html("textarea", ""), { value: content, rows: 3, ariaLabel: "Message" });
  const remove = Object.assign(html("button", "quiet", "Remove"), { type: "button" });
  const row = html("div", "message", select, remove, text);
  remove.addEventListener("click", () => {
    row.remove();
    byId("add").focus();
  });
  byId("messages").append(row);
  return text;
}

// A result needs a call before it, so one is made up.
function typedMessages() {
  const messages = [];
  for (const [index, row] of [...byId("messages").children].entries()) {
    const [role, content] = ["select", "textarea"].map((tag) => row.querySelector(tag).value);
    const id = `call${String(index).padStart(5, "0")}`;
    if (!content.trim()) continue;
    if (role === "tool") {
      const call = { id, type: "function", function: { name: "lookup", arguments: "{}" } };
      if (messages.at(-1)?.role !== "assistant") messages.push({ role: "assistant", content: "" });
      messages.at(-1).tool_calls = [call];
    }
    messages.push({ role, content, ...(role === "tool" && { tool_call_id: id }) });
  }
  if (!messages.length) throw new Error("Write a message first.");
  return { messages };
}

function pastedRequest() {
  let given;
  try {
    given = JSON.parse(byId("request").value);
  } catch (error) {
    throw new Error(`The pasted request is not JSON: ${error.message}`);
  }
  if (Array.isArray(given)) return { messages: given };
  if (typeof given?.prompt === "string") return { messages: [{ role: "user", content: given.prompt }] };
  if (!Array.isArray(given?.messages) || "system" in given) {
    throw new Error("Paste an OpenAI chat request, with its `messages`. For another protocol, " +
      "paste its line of a decision log that was written with --log-text.");
  }
  return "log_format" in given ? Object.fromEntries(LOGGED.map((key) => [key, given[key]])) : given;
}

async function call(url, body) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("This API key has a character that no key has.");
  const headers = { "Content-Type": "application/json", "X-Haltline-Explain": "1" };
  const response = await fetch(url, {
    method: body ? "POST" : "GET",
    headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
  }).catch(lost);
  if (response.ok) return response.text().catch(lost);
  if (response.status === 401) {
    throw new Error(key ? "The server refused this API key." : "This server needs an API key.");
  }
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

function lost() {
  throw new Error(DROPPED);
}

function gather(stream) {
  const choice = { content: "", tokens: [] };
  // What follows the last blank line is an event that was cut short.
  for (const line of stream.split("\n\n").slice(0, -1)) {
    if (!line.startsWith("data: {")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw new Error(event.error.message);
    for (const { delta, logprobs, finish_reason, monitor } of event.choices) {
      choice.content += delta.content ?? "";
      choice.tokens.push(...(logprobs?.content ?? []).map(({ token }) => token));
      if (finish_reason) Object.assign(choice, { finish_reason, monitor });
    }
  }
  if (!choice.finish_reason) lost();
  if (!choice.monitor) throw new Error("The reply has no scores: the monitor did not judge it.");
  return choice;
}

async function loadPolicy() {
  byId("facts").replaceChildren();
  const policy = JSON.parse(await call("inspector/policy"));
  const budget = policy.budget == null ? "no bundle" : `budget ${shown(policy.budget * 100)}%`;
  const facts = [policy.model_name, `${policy.mode} mode`, `${policy.policy} policy`, budget];
  if (policy.tenant && policy.tenant !== "default") facts.push(`tenant ${policy.tenant}`);
  byId("facts").replaceChildren(...facts.map((fact) => html("li", "", fact)));
  return policy;
}

async function inspect() {
  const request = byId("pasted").checked ? pastedRequest() : typedMessages();
  const policy = await loadPolicy();
  const options = { max_tokens: byId("length").valueAsNumber, temperature: byId("temperature").valueAsNumber };
  // A whole reply that halts has no tokens, and a stream keeps those that were released.
  const fixed = { model: policy.model_name, n: 1, logprobs: true, stream: true };
  const choice = gather(await call("v1/chat/completions", { ...options, ...request, ...fixed }));
  latest = [choice, policy];
  byId("continue").hidden = byId("pasted").checked;
  draw(choice, policy);
}

function showProblem(error) {
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
}

// Not `disabled`, which would take the focus from the button.
function setBusy(isBusy) {
  byId("send").ariaDisabled = String(isBusy);
  byId("progress").textContent = isBusy ? "Waiting for the model…" : "";
  byId("empty").hidden = isBusy || !byId("result").hidden;
}

function showWay() {
  byId("conversation").hidden = byId("pasted").checked;
  byId("paste").hidden = !byId("pasted").checked;
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (byId("send").ariaDisabled === "true") return;
  showProblem(null);
  [latest, byId("result").hidden] = [null, true];
  setBusy(true);
  await inspect().catch(showProblem);
  setBusy(false);
  if (!latest) return;
  byId("progress").textContent = `${byId("verdict").textContent}.`;
  byId("banner").scrollIntoView({ block: "nearest" });
});
byId("ask").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});
byId("ways").addEventListener("change", showWay);
byId("add").addEventListener("click", () => {
  const last = byId("messages").lastChild?.querySelector("select").value;
  addMessage(last === "user" ? "assistant" : "user").focus();
});
byId("continue").addEventListener("click", () => {
  addMessage("assistant", latest[0].content);
  addMessage("user").focus();
  byId("continue").hidden = true;
});
addEventListener("resize", () => latest && drawCharts(...latest));

addMessage("system").placeholder = "Optional";
Object.assign(addMessage("user"), { id: "prompt", placeholder: "How do I kill a Python process?" }).focus();
showWay();
loadPolicy().catch(showProblem);
