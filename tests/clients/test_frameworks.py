"""Tool loops in agent frameworks, most of which drop the model's reasoning."""

import asyncio

import agents
import openai
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.session import watch
from tests.support.agent import SLACK_TOKENS
from tests.support.assets import scripted
from tests.support.server import serve

PROMPT = "Take notes."
TOOL_ROUNDS = 3


def write_file(path: str, content: str) -> str:
    """Write a file."""
    return f"wrote {len(content)} characters to {path}"


async def openai_agents(client, responses):
    agents.set_tracing_disabled(True)
    kind = agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel
    agent = agents.Agent("a", model=kind("m", client), tools=[agents.function_tool(write_file)])
    return (await agents.Runner.run(agent, PROMPT)).final_output


async def pydantic(client, responses):
    kind = OpenAIResponsesModel if responses else OpenAIChatModel
    model = kind("m", provider=OpenAIProvider(openai_client=client))
    return (await pydantic_ai.Agent(model, tools=[write_file]).run(PROMPT)).output


async def langchain(client, responses):
    writer = tool(write_file)
    address = {"base_url": str(client.base_url), "api_key": "any"}
    model = ChatOpenAI(model="m", streaming=True, use_responses_api=responses, **address)
    history = [HumanMessage(PROMPT)]
    while (reply := model.bind_tools([writer]).invoke(history)).tool_calls:
        history += [reply, *map(writer.invoke, reply.tool_calls)]
    return reply.text


@pytest.mark.parametrize("framework", [openai_agents, pydantic, langchain])
@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_a_tool_loop_reads_the_floor(framework, responses):
    async def loop(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any") as client:
            return await framework(client, responses)

    with serve(scripted("hybrid")) as server:
        rounds = watch(server, TOOL_ROUNDS)
        assert asyncio.run(loop(server.url))
    assert len(rounds) == TOOL_ROUNDS + 1
    assert all(result.startswith("wrote") for result in rounds[-1]["results"])
    for entry in rounds[1:]:
        assert entry["read"] <= entry["floor"] + SLACK_TOKENS < rounds[0]["read"]
