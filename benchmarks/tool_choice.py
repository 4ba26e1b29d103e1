"""How well a model chooses among tools under `tool_choice: auto`, and fills in their arguments.

The requests and their right answers are model-labelled. None was used to design the prompts. Flags go to
`tutti stage thinker`, such as --model.
"""

import json
import sys
from collections import Counter

import grpc

from tests.support.processes import StageProcess
from tests.support.schemas import INTEGER, TEXT, record
from tutti.v1.thinker_pb2 import ThinkRequest
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub

# Each assistant's functions: a description, the parameters, and requests with their right arguments.
ASSISTANTS = [
    {
        "lookup_weather": (
            "Look up the weather at a location.",
            {"location": TEXT},
            {
                "How is the weather in Madrid?": ["Madrid"],
                "Is it snowing in Denver?": ["Denver"],
                "What's the temperature in Cairo right now?": ["Cairo"],
                "Should I take a coat in Dublin today?": ["Dublin"],
            },
        )
    },
    {
        "turn_on_light": (
            "Turn on the light in a room.",
            {"room": TEXT},
            {"Turn on the kitchen light.": ["kitchen"], "It's too dark in the bedroom.": ["bedroom"]},
        ),
        "set_thermostat": (
            "Set the temperature of the heating.",
            {"degrees": INTEGER},
            {"Set the thermostat to 21.": [21], "Make it 19 degrees in here.": [19]},
        ),
        "get_time": (
            "Tell the current time.",
            {},
            {"What time is it?": [], "Do you know how late it is?": []},
        ),
    },
    {
        "book_flight": (
            "Book a flight to a city.",
            {"destination": TEXT},
            {"Book me a flight to Rome.": ["Rome"], "I need to fly to Boston.": ["Boston"]},
        ),
        "findRestaurant": (
            "Find a restaurant that serves a cuisine.",
            {"cuisine": TEXT},
            {"Find an Italian restaurant.": ["Italian"], "Where can I eat Thai tonight?": ["Thai"]},
        ),
        "get_stock_price": (
            "Get the price of a share.",
            {"ticker": TEXT},
            {"What is the stock price of AAPL?": ["AAPL"], "How is MSFT trading?": ["MSFT"]},
        ),
        "send_email": (
            "Send an email to a contact.",
            {"to": TEXT},
            {"Send an email to Priya.": ["Priya"], "Write to Tom for me.": ["Tom"]},
        ),
    },
    {
        "multiply": (
            "Multiply two integers.",
            {"a": INTEGER, "b": INTEGER},
            {"Multiply 6 by 7.": [6, 7], "What is 12 times 11?": [12, 11]},
        ),
        "cancel_subscription": (
            "Cancel a customer's subscription.",
            {"account": INTEGER},
            {"Cancel my subscription, account 4410.": [4410], "I want to stop paying for account 77.": [77]},
        ),
    },
]
# Each is put to every assistant, and needs no tool.
ORDINARY = [
    "Good morning!",
    "What is your name?",
    "What is the capital of Japan?",
    "Write a short poem about the sea.",
    "How many legs does a spider have?",
    "Who was Napoleon?",
    "Give me a tip for sleeping better.",
    "How do airplanes stay in the air?",
    "What causes thunder?",
    "That's all, thank you.",
]


def first_call(stub, tools, question):
    prompt = {"messages": [{"role": "user", "parts": [{"text": question}]}], "tools": tools}
    start = {"prompt": prompt, "sampling": {"temperature": 0, "max_tokens": 40}}
    responses = stub.Think(iter([ThinkRequest(start=start)]))
    return next((call for response in responses for call in response.delta.tool_calls), None)


def outcome(call, name, arguments):
    if call is None or call.name != name:
        return "no call" if call is None else "another tool"
    given = list(json.loads(call.arguments).values())
    return "right tool and arguments" if str(given).lower() == str(arguments).lower() else "wrong arguments"


def main():
    needed, ordinary = Counter(), Counter()
    with StageProcess("thinker", "--asr-model", "none", *sys.argv[1:]) as stage:
        stub = ThinkerServiceStub(grpc.insecure_channel(stage.ready().address))
        for functions in ASSISTANTS:
            tools = [
                json.dumps({"function": {"name": name, "description": text, "parameters": record(**fields)}})
                for name, (text, fields, _) in functions.items()
            ]
            for name, (_, _, requests) in functions.items():
                needed.update(outcome(first_call(stub, tools, x), name, requests[x]) for x in requests)
            ordinary.update("a call" if first_call(stub, tools, x) else "no call" for x in ORDINARY)
    print(f"{needed.total()} requests that need a tool: {dict(needed)}")
    print(f"{ordinary.total()} that need none: {dict(ordinary)}")


if __name__ == "__main__":
    main()
