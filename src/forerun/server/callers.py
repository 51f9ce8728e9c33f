"""What a route is given beside its body."""

from typing import Annotated

from fastapi import Depends, Request

from forerun.dialects.service import Client
from forerun.owners import OWNER
from forerun.server.config import ServerConfig


async def _client(http: Request) -> Client:
    return Client(http.app.state.service, OWNER.get(), http.state.cleanup)


async def _config(http: Request) -> ServerConfig:
    config: ServerConfig = http.app.state.config
    return config


Caller = Annotated[Client, Depends(_client)]
Config = Annotated[ServerConfig, Depends(_config)]
