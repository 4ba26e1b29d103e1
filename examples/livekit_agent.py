"""A LiveKit agent on /v1/realtime, with your microphone: python examples/livekit_agent.py console

It needs `pip install 'livekit-agents[openai]'`. OPENAI_BASE_URL names a server at another address.
"""

import os

from livekit.agents import Agent, AgentServer, AgentSession, JobContext, cli
from livekit.plugins import openai

server = AgentServer()


def make_session():
    url = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
    return AgentSession(llm=openai.realtime.RealtimeModel(base_url=url, api_key="none"))


@server.rtc_session()
async def answer(context: JobContext):
    await make_session().start(Agent(instructions="You are a helpful assistant."), room=context.room)


if __name__ == "__main__":
    cli.run_app(server)
