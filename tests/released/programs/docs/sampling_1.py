llm.generate("Is it raining? ", grammar='root ::= "yes" | "no"')
llm.chat(messages, json_schema={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]})
