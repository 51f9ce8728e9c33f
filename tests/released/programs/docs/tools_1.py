import openai, pydantic


class Weather(pydantic.BaseModel):
    """Tells the weather in a city."""

    city: str


client = openai.OpenAI(base_url="http://127.0.0.1:8080/v1", api_key="none")
reply = client.chat.completions.create(
    model="any",
    messages=[{"role": "user", "content": "Is it raining in Oslo?"}],
    tools=[openai.pydantic_function_tool(Weather)],
    tool_choice="required",
)
print(reply.choices[0].message.tool_calls[0].function)
