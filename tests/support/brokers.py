"""Private message brokers."""

import socket

from tests.support.servers import Server, free_port, program


class RabbitMq(Server):
    LARGEST = 1_100_000

    def prepare(self):
        program("rabbitmq-server")
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}"
        self.mapper_port = free_port()
        # Or the node would start one that outlives it.
        self.mapper = self.spawn(
            program("epmd"), "-address", "127.0.0.1", "-port", self.mapper_port
        )
        (self.folder / "plugins").write_text("[].")
        settings = f"listeners.tcp.1 = 127.0.0.1:{self.port}\nmax_message_size = {self.LARGEST}\n"
        (self.folder / "rabbitmq.conf").write_text(settings + "disk_free_limit.absolute = 1MB\n")

    def __exit__(self, *_):
        if mapper := getattr(self, "mapper", None):
            mapper.kill()
            mapper.wait()
        super().__exit__()

    def command(self):
        no_spinning = "+S 2 +sbwt none +sbwtdcpu none +sbwtdio none"
        loopback = "-kernel inet_dist_use_interface {127,0,0,1}"
        variables = {
            "NODENAME": f"test{self.port}@localhost",
            "DIST_PORT": free_port(),
            "CONF_ENV_FILE": self.folder / "none",
            "CONFIG_FILE": self.folder / "rabbitmq.conf",
            "ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "MNESIA_BASE": self.folder,
            "LOG_BASE": self.folder,
            "SERVER_ADDITIONAL_ERL_ARGS": f"{no_spinning} {loopback}",
        }
        return [
            "env",
            f"HOME={self.folder}",
            f"ERL_EPMD_PORT={self.mapper_port}",
            "ERL_EPMD_ADDRESS=127.0.0.1",
            "RUNNING_UNDER_SYSTEMD=true",  # so that the script becomes the node
            *(f"RABBITMQ_{name}={value}" for name, value in variables.items()),
            program("rabbitmq-server"),
        ]

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True
