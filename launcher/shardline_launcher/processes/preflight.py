"""Before a download, the checks that need transformers. They run in a process of their own."""

import logging
import os
import socket
from functools import partial
from pkgutil import resolve_name

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.resolve import resolve
from shardline_launcher import entry_points
from shardline_launcher.config.model_settings import ModelSettings
from shardline_launcher.config.parsing import without_secrets
from shardline_launcher.processes.process import Child
from shardline_router.config import GeneratorConfig, WorkerConfig

log = logging.getLogger(__name__)


async def preflight(settings: ModelSettings) -> None:
    """Raises SetupError. With nothing to download, the router and the shards find out as soon."""
    if settings.program or not settings.checkpoint.missing_files():
        return
    log.info("Checking %s before its weights are downloaded", settings.router.model.id)
    job = partial(_check, settings.model, settings.router, settings.placement.world_size)
    child = await Child.spawn("preflight", without_secrets(os.environ))
    try:
        child.assign("preflight", job, settings.flags.logs)
        if last_word := await child.channel.receive():
            raise SetupError(last_word.text)
    finally:
        await child.kill()


def _check(
    model: ModelConfig, router: GeneratorConfig | WorkerConfig, world_size: int, _: socket.socket
) -> None:
    from shardline_router.text import tokenizer

    generates = isinstance(router, GeneratorConfig)
    if generates and resolve(model).spec is None:
        resolve_name(entry_points.PREFLIGHT)(model, world_size)
    tokenizer.prepare_process()
    load = tokenizer.load_tokenizer if generates else tokenizer.load_encoder_tokenizer
    logging.disable(logging.WARNING)  # the router gives the same warnings
    try:
        load(router.model)
    except Exception as error:
        raise SetupError(f"the tokenizer of {router.model.id} did not load: {error}") from None
