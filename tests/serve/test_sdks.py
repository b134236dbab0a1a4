"""OpenAI's and Anthropic's SDKs and LangChain, unchanged, against the real command.

`make test-clients` installs them and runs these, so each is imported where it is used.
"""

from contextlib import closing
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from draftloop.serve.ports import free_port
from tests.processes import DRAFTLOOP, started
from tests.serve import ferry as f
from tests.serve.ferry import CHAT, MESSAGES, RESPONSES, TOOLS, USER

pytestmark = [pytest.mark.clients, pytest.mark.ray]
KEY = "harbour-key"
either_way = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Berth(BaseModel, extra="forbid"):
    dock: Literal[2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(f.write_ferry(tmp_path_factory.mktemp("ferry")))


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    port, home = free_port(), tmp_path_factory.mktemp("home")
    flags = "--target", model, "--home", home, "--port", port, "--api-key", KEY
    with started(*DRAFTLOOP, "serve", *flags, "--set=serve.chunk_seconds=0") as server:
        server.wait_for(lambda: "Serving" in server.stderr, seconds=400)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(autouse=True)
def only_this_server(monkeypatch):
    for name in "NO_PROXY", "no_proxy":
        monkeypatch.setenv(name, "127.0.0.1")
    for name in "LANGSMITH_TRACING_V2", "LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2":
        monkeypatch.setenv(name, "false")


@pytest.fixture
def gpt(url):
    with closing(openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)) as client:
        yield client


@pytest.fixture
def claude(url):
    from anthropic import Anthropic

    options = {"max_retries": 0, "_strict_response_validation": True}
    with closing(Anthropic(base_url=url, api_key=KEY, **options)) as client:
        yield client


@either_way
def test_openais_chat_thinks_calls_a_tool_and_reads_its_result(gpt, model, streamed):
    def ask(messages):
        options = {"model": model, "messages": messages, "tools": TOOLS[CHAT], "temperature": 0}
        if not streamed:
            return gpt.chat.completions.create(**options).choices[0].message
        with gpt.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0].message

    said = ask([USER])
    [call] = said.tool_calls
    assert (said.reasoning, said.content) == (f.THOUGHT, f.TEXT)
    assert (call.function.name, call.function.arguments) == ("ferry", f.ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call.id, "content": f.RESULT}
    assert ask([USER, said, result]).content == f.ANSWER


@either_way
def test_openais_responses_think_call_a_tool_and_read_its_result(gpt, model, streamed):
    def ask(items):
        options = {"model": model, "input": items, "tools": TOOLS[RESPONSES], "temperature": 0}
        if not streamed:
            return gpt.responses.create(**options)
        with gpt.responses.stream(**options) as stream:
            return stream.get_final_response()

    first = ask(f.QUESTION)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == (f.THOUGHT, f.TEXT)
    assert (call.name, call.arguments) == ("ferry", f.ARGUMENTS)
    assert first.usage.output_tokens_details.reasoning_tokens == len(f.THINKING)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": f.RESULT}
    assert ask([USER, *first.output, result]).output_text == f.ANSWER


@either_way
def test_anthropics_messages_think_call_a_tool_and_read_its_result(claude, model, streamed):
    def ask(messages):
        options = {"model": model, "messages": messages, "tools": TOOLS[MESSAGES]}
        options["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        counted = claude.messages.count_tokens(**options).input_tokens
        options |= {"max_tokens": 1200, "extra_body": {"temperature": 0}}
        if streamed:
            with claude.messages.stream(**options) as stream:
                reply = stream.get_final_message()
        else:
            reply = claude.messages.create(**options)
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        return reply

    first = ask([USER])
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (f.THOUGHT, f.TEXT, "tool_use")
    assert (call.name, call.input) == ("ferry", {"dock": 2})
    result = [{"type": "tool_result", "tool_use_id": call.id, "content": f.RESULT}]
    later = [{"role": "assistant", "content": first.content}, {"role": "user", "content": result}]
    second = ask([USER, *later])
    assert ([x.text for x in second.content], second.stop_reason) == ([f.ANSWER], "end_turn")


def test_each_sdk_parses_structured_output_that_follows_thinking(gpt, claude, model):
    chat = gpt.chat.completions.parse(model=model, messages=[USER], response_format=Berth)
    response = gpt.responses.parse(model=model, input=f.QUESTION, text_format=Berth)
    message = claude.messages.parse(
        model=model, messages=[USER], max_tokens=99, output_format=Berth
    )
    said = chat.choices[0].message
    assert said.parsed == response.output_parsed == message.parsed_output == Berth(dock=2)
    assert said.reasoning == message.content[0].thinking == f.THOUGHT


def test_each_sdk_raises_its_own_errors(gpt, claude, model):
    import anthropic

    with pytest.raises(openai.BadRequestError, match="stores no responses") as refusal:
        gpt.responses.create(model=model, input="a", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").responses.create(model=model, input="a")
    asked = {"model": model, "messages": [USER], "max_tokens": 9}
    with pytest.raises(anthropic.BadRequestError, match=r"tools\.0\.type"):
        claude.messages.create(**asked, tools=[{"type": "bash_20250124", "name": "bash"}])
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(**asked | {"model": "other"})
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.create(**asked)


@pytest.fixture(params=[CHAT, RESPONSES, MESSAGES])
def chain(request, url, model):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    options = {"model": model, "api_key": KEY, "temperature": 0, "max_tokens": 99, "max_retries": 0}
    if request.param == MESSAGES:
        return ChatAnthropic(base_url=url, **options)
    responses = request.param == RESPONSES
    return ChatOpenAI(
        base_url=f"{url}/v1", use_responses_api=responses, stream_usage=True, **options
    )


@either_way
def test_langchain_calls_a_tool_and_reads_its_result(chain, streamed):
    from langchain_core.tools import tool

    @tool
    def ferry(dock: int) -> str:
        """Departures."""
        return {2: f.RESULT}[dock]

    def ask(messages):
        bound = chain.bind_tools([ferry])
        if not streamed:
            return bound.invoke(messages)
        first, *rest = bound.stream(messages)
        return sum(rest, first)

    said = ask([USER])
    [call] = said.tool_calls
    assert (said.text, said.usage_metadata["output_tokens"]) == (f.TEXT, len(f.SCRIPT) + 1)
    assert ask([USER, said, ferry.invoke(call)]).text == f.ANSWER


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(chain, method):
    assert chain.with_structured_output(Berth, method=method).invoke([USER]) == Berth(dock=2)
