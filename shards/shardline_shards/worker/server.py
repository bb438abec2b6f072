"""A rank's end of its one stream to the router. It imports no torch, so that it listens at once."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import grpc

from shardline_checkpoint.errors import SetupError
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig

Send = Callable[[shard_pb2.Reply | None], None]  # None ends the stream

_LINGER_SECONDS = 5.0
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),
    # A router on another host can vanish without closing its stream.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 120_000),
)


class RouterLink:
    """A thread reads the stream and answers pings. Other commands wait for `commands`."""

    def __init__(self, config: ShardConfig) -> None:
        self._handshake = config.handshake
        self._inbox: SimpleQueue[shard_pb2.Command | BaseException | None] = SimpleQueue()
        self._lock = threading.Lock()  # gRPC takes one write at a time
        self._send: Send | None = None

        def read(
            commands: Iterator[shard_pb2.Command], context: grpc.ServicerContext, send: Send
        ) -> None:
            self._read(commands, context, send)

        # gRPC then hands over a function that writes, which saves every reply a change of thread.
        read.experimental_non_blocking = True  # type: ignore[attr-defined]
        method: grpc.RpcMethodHandler[shard_pb2.Command, shard_pb2.Reply]
        method = grpc.stream_stream_rpc_method_handler(
            read, shard_pb2.Command.FromString, shard_pb2.Reply.SerializeToString
        )
        service = shard_pb2.DESCRIPTOR.services_by_name["Shard"].full_name
        handler = grpc.method_handlers_generic_handler(service, {"Run": method})
        self._server = grpc.server(
            ThreadPoolExecutor(2, "router-link"), [handler], options=_OPTIONS
        )
        try:
            if config.tls:
                credentials = grpc.ssl_server_credentials([config.tls])
                self._server.add_secure_port(config.address, credentials)
            else:
                self._server.add_insecure_port(config.address)
        except RuntimeError as error:
            raise SetupError(
                f"A shard cannot listen on {config.address}: it is taken, or its TLS is wrong."
            ) from error
        self._server.start()

    def commands(self) -> Iterator[shard_pb2.Command]:
        """Every command but the pings, until the stream ends."""
        while (item := self._inbox.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item

    def interrupt(self, error: BaseException) -> None:
        """Make `commands` raise another thread's error."""
        self._inbox.put(error)

    def send(self, reply: shard_pb2.Reply | None) -> None:
        """Any thread may call this. With no stream open the reply is dropped."""
        with self._lock:
            if self._send is not None:
                self._send(reply)

    def close(self) -> None:
        self.send(None)
        self._server.stop(grace=1).wait()

    def _read(
        self, commands: Iterator[shard_pb2.Command], context: grpc.ServicerContext, send: Send
    ) -> None:
        if self._handshake and (refusal := self._handshake.refusal(context.invocation_metadata())):
            context.abort(*refusal)
        with self._lock:
            if self._send is not None:
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "This shard has a router already.")
            self._send = send
        try:
            with suppress(grpc.RpcError):  # the router has gone
                for command in commands:
                    if command.HasField("ping"):
                        self.send(shard_pb2.Reply(ping=command.ping))
                    else:
                        self._inbox.put(command)
        finally:
            self._inbox.put(None)
            if self._handshake:  # no launcher will kill it, and its step may be the one that hung
                threading.Timer(_LINGER_SECONDS, os._exit, [1]).start()
