from forerun.api.requests import ChatRequest


def prompt_of(llm, messages, **options):
    """The prompt that a conversation gives, with its images' cells."""
    return llm._model.prepare_chat(ChatRequest(messages, options)).prompt
