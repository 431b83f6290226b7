import openai
import pydantic

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Capital(pydantic.BaseModel):
    city: str


def test_a_real_model_answers_follows_a_schema_and_calls_a_tool(launch):
    chat = launch(model=MODEL).client.chat.completions
    question = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": MODEL, "temperature": 0, "max_tokens": 40}

    reply = chat.create(**request, messages=question)
    assert (reply.model, reply.choices[0].finish_reason) == (MODEL, "stop")
    assert "Paris" in reply.choices[0].message.content

    reply = chat.parse(**request, messages=question, response_format=Capital)
    assert reply.choices[0].message.parsed == Capital(city="Paris")
    assert reply.usage.prompt_tokens_details.cached_tokens > 0

    tools = [openai.pydantic_function_tool(Capital, name="weather", description="A city's weather")]
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    named = {"type": "function", "function": {"name": "weather"}}
    with chat.stream(**request, messages=question, tools=tools, tool_choice=named) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Capital(city="Paris")

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain, 12 degrees."}
    request["max_tokens"] = 1
    reply = chat.create(**request, messages=[*question, message, result], tools=tools)
    assert reply.usage.prompt_tokens_details.cached_tokens > 100
