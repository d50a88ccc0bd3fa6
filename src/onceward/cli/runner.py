"""Running a consumer or a relay as a process."""

import importlib
import logging
import os
import sys

from onceward.cli.options import log_to_stderr
from onceward.errors import ConfigurationError
from onceward.messaging.service import Service


def load(path: str) -> Service:
    module, _, name = path.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ConfigurationError("name the consumer as MODULE:CONSUMER, as in shop.workers:billing")
    sys.path.insert(0, os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module's own import, where its traceback helps
        raise ConfigurationError(f"there is no module {error.name} here") from None
    if not isinstance(found, Service):
        raise ConfigurationError(f"the module {module} has no Consumer named {name}")
    return found


def serve(service: Service, *, drain: bool) -> None:
    if service._has_run:  # its module runs it when imported, and it has been stopped
        return
    ours = log_to_stderr()
    for noisy in map(logging.getLogger, ("pika", "onceward.kafka")):  # we report their failures
        noisy.setLevel(noisy.level or logging.CRITICAL)
    ours.info("Running %s", service)
    service._block(drains=drain)
    ours.info("Stopped")
