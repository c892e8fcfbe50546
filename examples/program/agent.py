"""A shop's assistant, written with the OpenAI Agents SDK. It knows nothing of worldloop: python agent.py QUESTION"""

import asyncio
import sys

from agents import Agent, AgentsException, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI
from shop import look_up


@function_tool
def get_price(item: str) -> int:
    """Its price."""
    return look_up("price", item)


@function_tool
def get_stock(item: str) -> int:
    """How many there are."""
    return look_up("stock", item)


@function_tool
def get_aisle(item: str) -> int:
    """Where it is."""
    return look_up("aisle", item)


tools = [get_price, get_stock, get_aisle]
assistant = Agent("Assistant", instructions="Look it up.", tools=tools, tool_use_behavior="stop_on_first_tool")


async def answer(client: AsyncOpenAI, task: dict[str, str]) -> str:
    settings = RunConfig(model=OpenAIResponsesModel("my-model", client), tracing_disabled=True)
    try:
        return str((await Runner.run(assistant, task["question"], run_config=settings, max_turns=1)).final_output)
    except AgentsException as error:  # The model called a tool that does not exist, or gave it wrong arguments.
        return f"No answer: {error}"


if __name__ == "__main__":
    print(asyncio.run(answer(AsyncOpenAI(), {"question": sys.argv[1]})))
