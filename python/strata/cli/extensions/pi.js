// Has pi ask Strata for a compaction's summary at the end of the cached conversation.
// pi still words the request and puts the summary together. If this fails, pi's own way runs.

import { compact, convertToLlm, serializeConversation } from "@earendil-works/pi-coding-agent";

// As much of a result as pi's own request shows. A whole one may be what filled the context.
const RESULT_CHARACTERS = 2000;
// After one of these entries, the last request is no longer how the conversation starts.
const EDITS = ["compaction", "context_edit", "model_change", "thinking_level_change"];
// pi flattens this in place of the messages, and `inPlace` takes it out again.
const STAND_IN = [{ role: "user", content: "(the conversation)", timestamp: 0 }];

const isOurs = (model) => model?.provider === "strata" && model.api === "openai-completions";

export default function (pi) {
  // The last request, since only that has what other extensions made of the conversation.
  let sent;

  pi.on("before_provider_request", ({ payload }, { model, sessionManager: session }) => {
    sent = isOurs(model) && {
      payload,
      leafId: session.getLeafId(),
      count: session.buildSessionProjection().messages.length,
    };
  });

  pi.on("session_before_compact", async (event, context) => {
    if (!isOurs(context.model)) return;
    const { preparation, branchEntries, customInstructions, signal } = event;
    keepFileLists(preparation.fileOps, branchEntries);
    const at = branchEntries.findIndex((entry) => entry.id === sent?.leafId);
    const stands = at >= 0 && !branchEntries.slice(at + 1).some((e) => EDITS.includes(e.type));
    // Only a request that pi has sent is free of the images that the user blocks.
    if (!stands && pi.getSettings().images?.blockImages) return;
    const ask = (_model, request, options) => {
      const instructions = inPlace(request, preparation.previousSummary);
      return { result: () => summarise(context, stands && sent, instructions, options) };
    };
    try {
      const compaction = await compact(
        withStandIn(preparation),
        context.model,
        undefined,
        undefined,
        customInstructions,
        signal,
        pi.getThinkingLevel(),
        ask,
      );
      return { compaction };
    } catch (error) {
      if (signal.aborted) return;
      context.ui.notify(`Strata: compacting without the cache: ${error.message}`, "warning");
    }
  });
}

// pi carries these over only from compactions that it made itself.
function keepFileLists(fileOps, entries) {
  const details = entries.findLast((entry) => entry.type === "compaction")?.details;
  for (const path of details?.readFiles ?? []) fileOps.read.add(path);
  for (const path of details?.modifiedFiles ?? []) fileOps.edited.add(path);
}

// The model sees a split turn together with those before it, so one summary covers them all.
function withStandIn(preparation) {
  return preparation.messagesToSummarize.length
    ? { ...preparation, messagesToSummarize: STAND_IN, isSplitTurn: false }
    : { ...preparation, turnPrefixMessages: STAND_IN };
}

// The text of pi's own request, pointing to what the model has already seen.
function inPlace(request, previousSummary) {
  const text = request.messages.map(textOf).join("\n\n");
  const pointed = text.replace(serializeConversation(STAND_IN), "(all the messages above)");
  return previousSummary
    ? pointed.replace(`\n${previousSummary}\n`, "\n(the summary at the start)\n")
    : pointed;
}

async function summarise({ model, modelRegistry, sessionManager }, sent, instructions, options) {
  const all = sessionManager.buildSessionProjection().messages;
  const unsent = convertToLlm(
    sent ? all.slice(sent.count).filter((message) => message.role !== "system") : all,
  );
  const lastReply = unsent.findLastIndex((message) => message.role === "assistant");
  const messages = unsent.map((message, index) =>
    index > lastReply && message.role === "toolResult" ? shortened(message) : message,
  );
  const onPayload = (payload) => {
    const history = [...(sent ? sent.payload.messages : []), ...payload.messages];
    // After an answer, a user message would have many templates write the history anew.
    const role = history.at(-1).role === "assistant" ? "system" : "user";
    return {
      ...(sent ? sent.payload : payload),
      messages: [...history, { role, content: instructions }],
      tool_choice: "none",
      // pi's own limit shrinks to nothing in a full context. Strata knows the room that is left.
      max_completion_tokens: model.maxTokens,
      strata_checkpoint: false,
    };
  };
  const stream = modelRegistry.streamSimple(model, { messages }, { ...options, onPayload });
  const reply = await stream.result();
  if (reply.stopReason !== "stop" || !textOf(reply).trim()) {
    throw new Error(reply.errorMessage ?? "the model wrote no whole summary");
  }
  return reply;
}

function shortened(result) {
  const text = textOf(result);
  const shown = text.length > RESULT_CHARACTERS ? `${text.slice(0, RESULT_CHARACTERS)}…` : text;
  return { ...result, content: [{ type: "text", text: shown }] };
}

function textOf({ content }) {
  return typeof content === "string" ? content : content.map((part) => part.text ?? "").join("");
}
