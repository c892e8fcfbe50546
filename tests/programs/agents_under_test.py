"""Agent programs, each written as its library's own docs write one: python agents_under_test.py LIBRARY QUESTION"""

import json
import sys

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def with_openai(question):
    from openai import OpenAI

    client, messages = OpenAI(), [{"role": "user", "content": question}]
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
    for _ in range(2):
        messages.append(
            reply := client.chat.completions.create(model="m", messages=messages, tools=tools).choices[0].message
        )
        results = [(call.id, add(**json.loads(call.function.arguments))) for call in reply.tool_calls or ()]
        answers = [{"role": "tool", "tool_call_id": name, "content": str(result)} for name, result in results]
        messages += answers or [{"role": "user", "content": "Check it."}]
    return reply.content


def with_anthropic(question):
    from anthropic import Anthropic

    client, messages = Anthropic(), [{"role": "user", "content": question}]
    for _ in range(2):
        tools = [{"name": "add", "input_schema": SCHEMA}]
        with client.messages.stream(model="m", max_tokens=200, messages=messages, tools=tools) as stream:
            reply = stream.get_final_message()
        uses = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": str(add(**use.input))} for use in uses]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results or "Check it."},
        ]
    return reply.content[0].text


def with_agents(question):
    from agents import Agent, Runner, function_tool

    return Runner.run_sync(Agent("Adder", model="m", tools=[function_tool(add)]), question).final_output


def with_smolagents(question):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    return ToolCallingAgent([tool(add)], OpenAIModel("m"), max_steps=2, verbosity_level=-1).run(question)


if __name__ == "__main__":
    print(globals()[f"with_{sys.argv[1]}"](sys.argv[2]))
