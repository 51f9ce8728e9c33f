"""What the routes share: the model, the defaults, and the way from a request's fields to running jobs."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import Depends
from fastapi import Request as HttpRequest

from forerun.cache.scope import Scope
from forerun.chat.conversation import Chat
from forerun.chat.prepared import PreparedChat
from forerun.engine.generation import GenerationOptions, Scoring
from forerun.errors import InputError
from forerun.graph.prompt import Prompt
from forerun.runtime import Runtime
from forerun.sampling import SamplingOptions
from forerun.sampling.options import SAMPLERS, is_sampler
from forerun.server.errors import ApiError
from forerun.server.fields import NUMBERS, Generation, LoraScale, Mixed
from forerun.server.run import Run
from forerun.server.settings import MOST_CHOICES, Settings
from forerun.server.worker import Job, Worker

_READERS = 4


class Service:
    def __init__(self, runtime: Runtime, settings: Settings, name: str) -> None:
        self.runtime, self.settings, self.name = runtime, settings, settings.alias or name
        self.created = int(time.time())
        self.scales = tuple(scale * settings.lora_applied for _, scale in settings.lora)  # unless a request brings some
        if not runtime.program.encodes:
            runtime.request(Prompt([0]), settings.sampling, settings.generation)  # a default that cannot work shows now
        self.readers = asyncio.Semaphore(_READERS)  # requests for embeddings that take turns with the engine
        self.reading = 0  # and all that run or wait
        self.worker = Worker(runtime.engine, settings.slots, settings.queue)
        self.worker.metrics.watch(
            "kv_pages_held", "KV pages that sequences hold.", lambda: runtime.engine.runner.cache.held
        )

    def close(self) -> None:
        self.worker.close()
        self.runtime.close()

    def scales_of(self, given: Sequence[LoraScale]) -> tuple[float, ...]:
        """An adapter that is not named is off."""
        count = len(self.settings.lora)
        if wrong := [one.id for one in given if one.id >= count]:
            raise ApiError(400, f"lora: there is no adapter with id {wrong[0]}, since {count} are loaded", "lora")
        named = {one.id: one.scale for one in given}
        return tuple(named.get(index, 0.0) for index in range(count))

    def tokenize(self, content: str | Mixed, *, add_special: bool, parse_special: bool = True) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate([content] if isinstance(content, str) else content):
            if isinstance(part, str):
                tokens += self.runtime.tokenizer.encode(
                    part, add_special=add_special and not index, parse_special=parse_special
                )
            else:
                tokens += self.runtime.limits.token_ids([min(max(part, -1), 2**31)])
        return tokens


class Client:
    """The service, as one HTTP request sees it."""

    def __init__(self, http: HttpRequest) -> None:
        self.service: Service = http.app.state.service
        self.runtime: Runtime = self.service.runtime
        self.settings: Settings = self.service.settings
        self.path, self.owner = http.scope["path"], int(http.state.owner)
        self._cleanup: ExitStack = http.state.cleanup

    def scope(self, lora: Sequence[LoraScale] | None = None) -> Scope:
        scales = self.service.scales_of(lora) if lora else self.service.scales
        return Scope(self.owner, None if scales == tuple(scale for _, scale in self.settings.lora) else scales)

    async def exchange(self, chat: Chat) -> PreparedChat:
        settings, defaults = self.settings, self.settings.sampling
        chat = replace(
            chat,
            variables={**settings.variables, **chat.variables},
            prefill=settings.prefill and chat.prefill,
            reasoning_apart=settings.reasoning_apart and chat.reasoning_apart,
        )
        if chat.schema is None and not chat.grammar and not chat.tools:
            chat = replace(chat, schema=defaults.json_schema, grammar=defaults.grammar)
        return await asyncio.to_thread(PreparedChat, self.runtime.template, chat)

    async def chat(self, body: Generation, chat: Chat, scoring: Scoring | None = None) -> tuple[Run, PreparedChat]:
        self.service.worker.check_room(body.n)
        schema = body.json_schema if chat.schema is None else chat.schema
        exchange = await self.exchange(replace(chat, schema=schema, grammar=body.grammar))
        return await self.start(body, lambda: [exchange.prompt], "messages", scoring, exchange), exchange

    async def start(
        self,
        body: Generation,
        prompts: Callable[[], list[Prompt]],
        field: str,
        scoring: Scoring | None = None,
        exchange: PreparedChat | None = None,
    ) -> Run:
        """Queues the jobs, which stop when the HTTP request ends. `prompts` is called in a thread."""
        worker = self.service.worker
        worker.check_room(body.n)  # a refusal does not wait for the tokenizer
        if body.id_slot >= len(worker.slots):
            raise ApiError(400, f"id_slot must be below {len(worker.slots)}, not {body.id_slot}", "id_slot")
        run = Run(self.runtime.tokenizer)

        def prepare() -> None:
            run.sampling = self._sampling(body, exchange.constraints if exchange else None)
            run.options = self._options(body, scoring, exchange)
            for prompt in self._checked(prompts, field, body.n):
                for choice in range(body.n):
                    request = self.runtime.request(prompt, run.sampling, replace(run.options, choice=choice))
                    run.jobs.append(
                        Job(len(run.jobs), request, prompt, run.report, None if body.id_slot < 0 else body.id_slot)
                    )

        await asyncio.to_thread(prepare)
        self._cleanup.callback(partial(worker.cancel, run.jobs))
        worker.submit(run.jobs)
        return run

    def _checked(self, read: Callable[[], list[Prompt]], field: str, choices: int) -> list[Prompt]:
        try:
            prompts, n_ctx = read(), self.runtime.n_ctx
        except InputError as error:
            raise ApiError.of(type(error)(f"{field}: {error}")).about(field) from None
        if not prompts or not all(prompts):
            raise ApiError(400, f"{field} is empty, and this model has no token to begin a text with", field)
        if len(prompts) * choices > MOST_CHOICES:
            raise ApiError(400, f"{field}: {len(prompts)} prompts times n are more than {MOST_CHOICES} choices", field)
        if (longest := max(map(len, prompts))) >= n_ctx:
            # Clients know this error by these words, and shorten their history.
            sizes = f"it has {longest} tokens, and the maximum context length is {n_ctx} tokens with the reply"
            message = f"the request exceeds the available context size: the prompt is too long: {sizes}"
            raise ApiError(400, message, field, type="exceed_context_size_error", n_prompt_tokens=longest, n_ctx=n_ctx)
        return prompts

    def _sampling(self, body: Generation, constraints: Mapping[str, Any] | None) -> SamplingOptions:
        given = {name: getattr(body, name) for name in (*NUMBERS, "seed", "dry_sequence_breakers")}
        if isinstance(body.samplers, str):
            names = {letter: name for name, letter in SAMPLERS.items()}
            given["samplers"] = [names[letter] for letter in body.samplers[:32] if letter in names]
        elif body.samplers is not None:  # front ends list those of every engine
            given["samplers"] = list(filter(is_sampler, body.samplers))
        if body.logit_bias:
            given["logit_bias"] = self._biases(body.logit_bias)
        given = {name: value for name, value in given.items() if value is not None}
        if constraints is None and (body.grammar or body.json_schema is not None):
            constraints = {"grammar": body.grammar, "json_schema": body.json_schema}
        return replace(self.settings.sampling, **given, **constraints or {})

    def _biases(self, given: Any) -> list[tuple[int, Any]]:
        """A text stands for each of its tokens. In an object, a key of digits is an id."""
        if isinstance(given, dict):
            given = [(int(key) if key.isdecimal() and len(key) < 12 else key, bias) for key, bias in given.items()]
        given = [(key, bias) for key, bias in given if bias is not True]
        encode = partial(self.runtime.tokenizer.encode, parse_special=False)
        return [(token, bias) for key, bias in given for token in (encode(key) if isinstance(key, str) else [key])]

    def _options(self, body: Generation, scoring: Scoring | None, exchange: PreparedChat | None) -> GenerationOptions:
        defaults = self.settings.generation
        limits = [limit for limit in (body.max_tokens, defaults.max_tokens) if limit is not None and limit >= 0]
        most = min(limits, default=-2 if body.max_tokens == -2 else defaults.max_tokens)
        return replace(
            defaults,
            max_tokens=most,
            stop=[*defaults.stops, *([body.stop] if isinstance(body.stop, str) else body.stop)],
            special=defaults.special or (exchange.shown if exchange else False),
            n_keep=defaults.n_keep if body.n_keep is None else body.n_keep,
            n_discard=body.n_discard,
            cache_prompt=body.cache_prompt,
            scope=self.scope(body.lora),
            scoring=scoring or (None if most else Scoring()),  # a limit of 0 is how clients warm the cache
        )


async def _client(http: HttpRequest) -> Client:
    return Client(http)


Caller = Annotated[Client, Depends(_client)]
