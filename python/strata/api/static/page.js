// Clients choose some of what is shown here, so it only ever enters the page as `textContent`.

const POLL_MS = 1000;
const BUSY_POLL_MS = 300;
const TIMEOUT_MS = 5000;
const KEY_ITEM = "strata-api-key";
const STOPS = {
  end: "answered",
  length: "hit the token limit",
  stop_string: "hit a stop string",
  cancelled: "cancelled",
};

const byId = (id) => document.getElementById(id);
const count = (n) => n.toLocaleString("en-US");
const percent = (part, whole) => `${whole ? (100 * part) / whole : 0}%`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const spaced = (name) => name.replaceAll("_", " ");
const isRunning = (request) => !["finished", "failed"].includes(request.state);

function duration(seconds) {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

function size(bytes) {
  const [value, unit] = bytes < 2 ** 30 ? [bytes / 2 ** 20, "MiB"] : [bytes / 2 ** 30, "GiB"];
  return `${Number(value.toFixed(value < 100 ? 1 : 0))} ${unit}`;
}

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function fromTemplate(id, texts) {
  const item = byId(id).content.firstElementChild.cloneNode(true);
  for (const [selector, text] of Object.entries(texts)) {
    item.querySelector(selector).textContent = text;
  }
  return item;
}

function ask(path, options = {}) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  return fetch(path, { headers, signal: AbortSignal.timeout(TIMEOUT_MS), ...options });
}

function modelRow(model, canLoad) {
  const action = ["loaded", "loading"].includes(model.status) ? "unload" : "load";
  const memory = Object.entries(model.memory_bytes).map(([device, bytes]) => `${size(bytes)} on ${device}`);
  const context = model.context_tokens && `${count(model.context_tokens)}-token context`;
  const item = fromTemplate("model-row", {
    ".name": model.id,
    ".facts": [model.kind, context, ...memory].filter(Boolean).join(" · "),
    ".state": model.error ? "failed" : model.status,
    button: action === "load" ? "Load" : "Unload",
    ".reasons": model.error ?? "",
  });
  item.querySelector("button").hidden = !canLoad;
  item.querySelector("button").addEventListener("click", () => {
    const body = JSON.stringify({ model: model.id });
    ask(`models/${action}`, { method: "POST", body }).catch(console.warn).finally(poll);
  });
  return item;
}

// Tokens in the order of the prompt. `unread` is what the model has not reached.
function segments({ report, position, prompt_tokens }) {
  const reused = report?.cached_tokens ?? 0;
  const read = Math.max(0, position - reused);
  const reread = Math.min(read, report?.reread_tokens ?? 0);
  return { reused, reread, new: read - reread, unread: prompt_tokens - reused - read };
}

function counts(request, tokens) {
  if (request.refused) return request.prompt_tokens ? `${count(request.prompt_tokens)} tokens` : "";
  const ahead = request.report?.read_ahead_tokens;
  return [
    `${count(tokens.reused)} reused${ahead ? ` (${count(ahead)} read ahead)` : ""}`,
    tokens.reread && `${count(tokens.reread)} re-read`,
    `${count(tokens.new)} new`,
    tokens.unread && `${count(tokens.unread)} unread`,
    request.drafted_tokens && `${count(request.accepted_tokens)} of ${count(request.drafted_tokens)} drafted tokens accepted`,
  ].filter(Boolean).join(" · ");
}

function outcome(request, tokens) {
  switch (request.state) {
    case "queued":
      return { time: "Queued", end: "" };
    case "reading": {
      const read = tokens.reread + tokens.new;
      const total = read + tokens.unread;
      const share = Math.floor((100 * read) / total);
      const time = request.encoding_image ? "Encoding an image" : `Reading ${share}%`;
      return { time, end: `${count(read)} of ${count(total)} tokens` };
    }
    case "replying": {
      const rate = request.tokens_per_second;
      const end = `${count(request.written_tokens)} tokens${rate ? `, ${rate.toFixed(1)} a second` : ""}`;
      return { time: "Replying", end };
    }
    case "failed":
      return { time: request.refused ? "Refused" : "Failed", end: spaced(request.refused ?? "") };
    default:
      if (["embeddings", "rerank"].includes(request.route) && request.timings) {
        return { time: duration(request.timings.read_seconds), end: "answered" };
      }
      return {
        time: request.reply_tokens ? `${duration(request.timings.first_token_seconds)} to first token` : "",
        end: STOPS[request.stop_reason] ?? `called ${request.calls.join(", ") || "a tool"}`,
      };
  }
}

function reason(miss) {
  const item = element("li", `${miss.detail || spaced(miss.cause)} (${count(miss.tokens)} tokens)`);
  if (miss.excerpt) item.append(element("q", miss.excerpt));
  return item;
}

function slip(label, { kind, tool }) {
  return element("li", `${label}: ${spaced(kind)}${tool ? ` (${tool})` : ""}`);
}

function row(request, longestTokens) {
  const tokens = segments(request);
  const { time, end } = outcome(request, tokens);
  const speed = request.state === "finished" && request.tokens_per_second;
  const rate = speed && `${speed.toFixed(1)} tokens a second`;
  const item = fromTemplate("request", {
    time: new Date(request.created * 1000).toLocaleTimeString("en-GB"),
    ".route": request.route,
    ".parties": [request.model, request.client, rate].filter(Boolean).join(" · "),
    ".counts": counts(request, tokens),
    ".match": request.report ? `match=${request.report.match}` : "",
    ".time": time,
    ".end": end,
  });
  item.className = isRunning(request) ? "running" : request.state;
  item.querySelector(".bar").hidden = Boolean(request.refused);
  item.querySelector(".bar").style.width = percent(request.prompt_tokens, longestTokens);
  for (const part of item.querySelectorAll(".bar i")) {
    part.hidden = !tokens[part.className];
    part.style.flexGrow = tokens[part.className];
  }
  const reasons = item.querySelector(".reasons");
  reasons.append(...(request.report?.misses ?? []).map(reason));
  reasons.append(...(request.report?.repairs ?? []).map((repair) => slip("Repaired", repair)));
  reasons.append(...(request.report?.broken_calls ?? []).map((call) => slip("Broken call", call)));
  if (request.error) reasons.append(element("li", request.error));
  return item;
}

function showTier(name, usedBytes, budgetBytes) {
  byId(name).textContent = budgetBytes ? size(usedBytes) : "Off";
  byId(`${name}-note`).textContent = budgetBytes ? `of ${size(budgetBytes)}` : "";
  byId(`${name}-fill`).style.width = percent(usedBytes, budgetBytes);
}

function showTotals(requests) {
  const answered = requests.filter((request) => request.reply_tokens);
  const total = sum(answered.map((request) => request.prompt_tokens));
  const reused = sum(answered.map((request) => request.report.cached_tokens));
  const waits = answered.map((r) => r.timings.first_token_seconds).sort((a, b) => a - b);
  byId("reused-share").textContent = total ? `${Math.floor((100 * reused) / total)}%` : "–";
  byId("reused-note").textContent = total ? `of ${count(total)}` : "";
  byId("first-token").textContent = total ? duration(waits[(waits.length - 1) >> 1]) : "–";
}

let shownModels = "";

function show({ version, models, can_load, cache, requests }) {
  byId("version").textContent = `v${version}`;
  // A button that is redrawn under the pointer loses its click.
  if (shownModels !== JSON.stringify(models)) {
    byId("models").replaceChildren(...models.map((model) => modelRow(model, can_load)));
  }
  shownModels = JSON.stringify(models);
  showTier("ram", cache.ram_bytes, cache.ram_budget_bytes);
  showTier("disk", cache.disk_bytes, cache.disk_budget_bytes);
  showTotals(requests);
  const longestTokens = Math.max(...requests.map((request) => (request.refused ? 0 : request.prompt_tokens)));
  byId("requests").replaceChildren(...requests.map((request) => row(request, longestTokens)));
  byId("empty").hidden = requests.length > 0;
}

function showStatus(text) {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").classList.toggle("live", text === "Live");
}

function askForKey(refused) {
  sessionStorage.removeItem(KEY_ITEM);
  byId("unlock-hint").textContent = refused
    ? "The server refused that key."
    : "This server needs a key. It is kept in this tab only, and you see the requests made with it.";
  showStatus("Locked");
  byId("key").focus();
}

let shownText = "";

// Gives the time until the next refresh, or null while a key is awaited.
async function refresh() {
  const key = sessionStorage.getItem(KEY_ITEM);
  const query = new URLSearchParams({ cache_salt: byId("salt").value });
  const response = await ask(`strata/requests?${query}`);
  const locked = response.status === 401;
  byId("unlock").hidden = !locked;
  byId("dashboard").hidden = !response.ok;
  if (locked) {
    askForKey(key !== null);
    return null;
  }
  if (!response.ok) {
    showStatus(`Refused (HTTP ${response.status})`);
    return POLL_MS;
  }
  const text = await response.text();
  const state = JSON.parse(text);
  // Redrawing would drop the reader's selection.
  if (text !== shownText) show(state);
  shownText = text;
  showStatus("Live");
  return state.requests.some(isRunning) ? BUSY_POLL_MS : POLL_MS;
}

let timer;

async function poll() {
  let delay = POLL_MS;
  try {
    if (!document.hidden) delay = await refresh();
  } catch (error) {
    console.warn(error);
    showStatus("Server unreachable");
  }
  clearTimeout(timer);
  if (delay !== null) timer = setTimeout(poll, delay);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
  byId("key").value = "";
  poll();
});
byId("salt").addEventListener("input", poll);

const base = new URL(".", location.href).href.slice(0, -1);
byId("openai-url").textContent = `${base}/v1`;
byId("anthropic-url").textContent = base;
byId("connect-command").textContent = `strata connect claude --url ${base}`;
poll();
