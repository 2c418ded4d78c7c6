"""An agent on pydantic-ai."""

from pydantic_ai import Agent
from task import INSTRUCTIONS, MODEL, TURNS, read_page

agent = Agent(f"openai-responses:{MODEL}", system_prompt=INSTRUCTIONS, tools=[read_page])
history = []
for turn in TURNS:
    result = agent.run_sync(turn, message_history=history)
    history = result.all_messages()
    print(result.output)
