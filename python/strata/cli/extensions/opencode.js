// Has opencode ask Strata for a compaction's summary at the end of the cached conversation.
// No hook can change that request's messages, so this wraps the provider's `fetch`.
// opencode still words the request. If this fails, its own request is sent as it was.

// As much of a result as opencode's own request shows. A whole one may be what filled the context.
const RESULT_CHARACTERS = 2000;
const REMEMBERED_SESSIONS = 32;
const AGENT = "x-strata-agent";

export const StrataCompaction = async ({ client }) => {
  // By session: its newest message, and the last request that Strata took, with the same.
  const sessions = new Map();

  async function appended(id, own) {
    const sent = sessions.get(id)?.sent;
    if (!sent) return;
    const last = JSON.parse(sent.body);
    const all = (await client.session.messages({ path: { id } })).data;
    const at = all.findIndex(({ info }) => info.id === sent.newestId);
    const unsent = all.slice(at + 1);
    // The user has undone a part of that request, or a summary has replaced it.
    if (at < 0 || unsent.some(({ info }) => info.summary === true && info.finish)) return;
    const text = own.messages.map((message) => message.content).join("\n\n");
    const instructions = inPlace(text);
    if (last.model !== own.model || instructions === text) return;
    const history = [...last.messages, ...unsent.flatMap(asChat)];
    // After an answer, a user message would have many templates write the history anew.
    const role = history.at(-1).role === "assistant" ? "system" : "user";
    const messages = [...history, { role, content: instructions }];
    return JSON.stringify({ ...last, messages, tool_choice: "none", strata_checkpoint: false });
  }

  const wrap = (send) => async (url, init) => {
    const headers = new Headers(init.headers);
    const [id, agent] = [headers.get("x-opencode-session-id"), headers.get(AGENT)];
    const ownWay = () => send(url, init);
    if (agent === "compaction") {
      const response = await appended(id, JSON.parse(init.body))
        .then((body) => body && send(url, { ...init, body }))
        .catch(() => undefined);
      return response?.ok ? new Response(checked(response, ownWay), response) : ownWay();
    }
    const [session, response] = [sessions.get(id), await ownWay()];
    if (session && response.ok && agent !== "title") {
      session.sent = { body: init.body, newestId: session.newestId };
    }
    return response;
  };

  return {
    async config({ provider }) {
      const options = provider?.strata?.options;
      if (options) options.fetch = wrap(options.fetch ?? fetch);
    },
    async "chat.headers"({ agent, model }, { headers }) {
      if (model.providerID === "strata") headers[AGENT] = encodeURIComponent(agent);
    },
    async "experimental.chat.messages.transform"(_input, { messages }) {
      const { id, sessionID } = messages.at(-1)?.info ?? {};
      const session = { ...sessions.get(sessionID), newestId: id };
      sessions.delete(sessionID);
      sessions.set(sessionID, session);
      if (sessions.size > REMEMBERED_SESSIONS) sessions.delete(sessions.keys().next().value);
    },
  };
};

// The text of opencode's own request, pointing to what the model has already seen.
function inPlace(text) {
  return text
    .replace(/(<conversation>\n).*(\n<\/conversation>)/s, "$1(all the messages above)$2")
    .replace(/(<prior-summary>\n).*(\n<\/prior-summary>)/s, "$1(the summary at the start)$2");
}

function asChat({ info, parts }) {
  const ofType = (type) => parts.filter((part) => part.type === type && !part.ignored);
  const textOf = (type) => ofType(type).reduce((text, part) => text + part.text, "");
  const [content, calls] = [textOf("text"), ofType("tool")];
  if (info.summary === true || !(content || calls.length)) return [];
  if (info.role === "user") return [{ role: "user", content }];
  const tool_calls = calls.map(({ callID, tool, state }) => ({
    id: callID,
    function: { name: tool, arguments: JSON.stringify(state.input) },
  }));
  const results = calls.map(({ callID, state }) => {
    const text = state.output ?? state.error ?? "";
    const shown = text.length > RESULT_CHARACTERS ? `${text.slice(0, RESULT_CHARACTERS)}…` : text;
    return { role: "tool", tool_call_id: callID, content: shown };
  });
  const reply = { role: "assistant", content, reasoning_content: textOf("reasoning"), tool_calls };
  return [reply, ...results];
}

// The stream, held back until it is known to be a whole summary; or else that of `ownWay`.
async function* checked(response, ownWay) {
  const chunks = [];
  try {
    for await (const chunk of response.body) {
      chunks.push(chunk);
      // opencode gives up on a silent stream.
      yield Buffer.from(":\n\n");
    }
    if (isSummary(Buffer.concat(chunks).toString())) return yield* chunks;
  } catch {
    // After an abort, the next request fails at once in the same way.
  }
  const own = await ownWay();
  yield* own.ok ? own.body : [Buffer.from(`data: ${await own.text()}\n\n`)];
}

function isSummary(stream) {
  const events = stream.split("\n").filter((line) => line.startsWith("data: {"));
  const choices = events.flatMap((line) => JSON.parse(line.slice("data: ".length)).choices ?? []);
  const hasText = choices.some((choice) => choice.delta?.content?.trim());
  return hasText && choices.some((choice) => choice.finish_reason === "stop");
}
