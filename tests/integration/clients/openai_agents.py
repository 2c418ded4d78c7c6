"""An agent on `openai-agents`. Modes: session, previous_response_id, compact."""

import asyncio
import sys

from agents import Agent, OpenAIResponsesCompactionSession, Runner, SQLiteSession, function_tool
from task import INSTRUCTIONS, MODEL, TURNS, read_page


async def main(mode):
    agent = Agent(name="reader", model=MODEL, instructions=INSTRUCTIONS, tools=[function_tool(read_page)])
    session, response_id = SQLiteSession("book"), None
    if mode == "compact":
        session = OpenAIResponsesCompactionSession("book", session, model=MODEL)
    for turn in TURNS:
        chain = {"previous_response_id": response_id, "auto_previous_response_id": True}
        memory = chain if mode == "previous_response_id" else {"session": session}
        result = await Runner.run(agent, turn, max_turns=100, **memory)
        response_id = result.last_response_id
        print(result.final_output)


asyncio.run(main(sys.argv[1]))
