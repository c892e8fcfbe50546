"""A stockroom's assistant, written with the OpenAI Agents SDK. It reaches its tools over MCP.

python agent.py MCP_URL INSTRUCTIONS REQUEST
"""

import asyncio
import sys
from functools import partial

import httpx
from agents import Agent, AgentsException, OpenAIChatCompletionsModel, RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI

# All sessions share one TLS context, since loading the certificates takes longer than the rest of an episode.
http_client = partial(httpx.AsyncClient, verify=httpx.create_ssl_context())


async def answer(client: AsyncOpenAI, task: dict[str, str]) -> str:
    settings = RunConfig(model=OpenAIChatCompletionsModel("my-model", client), tracing_disabled=True)
    address = {"url": task["mcp_url"], "timeout": 120, "httpx_client_factory": http_client}
    async with MCPServerStreamableHttp(address, cache_tools_list=True, client_session_timeout_seconds=120) as server:
        assistant = Agent("Assistant", instructions=task["instructions"], mcp_servers=[server])
        try:
            return str((await Runner.run(assistant, task["task"], run_config=settings, max_turns=4)).final_output)
        except AgentsException as error:  # The model called a tool that does not exist, or did not stop calling.
            return f"No answer: {error}"


if __name__ == "__main__":
    print(asyncio.run(answer(AsyncOpenAI(), dict(zip(("mcp_url", "instructions", "task"), sys.argv[1:], strict=True)))))
