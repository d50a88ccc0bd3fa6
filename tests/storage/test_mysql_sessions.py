"""How each driver logs in to MySQL, and what it meets when the server ends an idle session."""

import uuid

import pytest
import sqlalchemy as sa

from onceward import idempotent
from onceward.runtime.flow import arun
from onceward.storage.registry import open_store
from tests.support.servers import MariaDb, certificate
from tests.support.waiting import auntil

pytestmark = pytest.mark.thorough
each_driver = pytest.mark.parametrize("kind", ["mysql", "mysql+asyncmy", "mysql+aiomysql"])


def charging(url):
    @idempotent(url, key="order", name="charge")
    async def charge(order):
        return uuid.uuid4()

    return charge


def with_new_user(server, url, condition=""):
    """Oracle's MySQL has not cached this password, so the driver must send it encrypted."""
    url, name = sa.make_url(url), f"shop{uuid.uuid4().hex[:8]}"
    server.admin(
        f"CREATE USER {name}@localhost IDENTIFIED BY 'p@ss/word' {condition}",
        f"GRANT ALL ON {url.database}.* TO {name}@localhost",
    )
    return url.set(username=name, password="p@ss/word").render_as_string(hide_password=False)


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
@pytest.mark.parametrize(
    ("kind", "query"),
    [("mysql", ""), ("mysql+aiomysql", ""), ("mysql+asyncmy", "?allow_public_key_retrieval=true")],
)
async def test_a_first_login_with_a_password(kind, query, is_async, new_store, server):
    """A consumer changes the URL's driver to suit its handler."""
    url = with_new_user(server("mysql"), new_store(kind)) + query
    store = open_store(url).with_driver(is_async=is_async)
    user = await arun(store.call(lambda db: db.scalar(sa.text("SELECT CURRENT_USER()"))))
    assert user == f"{sa.make_url(url).username}@localhost"


@pytest.fixture(scope="module")
def with_tls(server):
    server("mysql")  # which skips the test if there is none

    class WithTls(MariaDb):
        def command(self):
            self.pem = certificate(self.folder)
            self.pem.chmod(0o644)
            files = f"--ssl-cert={self.pem}", f"--ssl-key={self.pem}"
            return [*super().command(), "--tls-version=TLSv1.2,TLSv1.3", *files]

    with WithTls() as started:
        yield started


@each_driver
async def test_a_login_that_requires_tls(kind, with_tls):
    with with_tls.empty() as url:
        url = with_new_user(with_tls, url.replace("mysql", kind, 1), "REQUIRE SSL")
        charge = charging(f"{url}?ssl_ca={with_tls.pem}")
        assert await charge("A") == await charge("A")


@each_driver
async def test_a_session_that_the_server_ended_as_idle_is_replaced(kind, new_store, server):
    """Oracle's MySQL writes an error to it first, which is then read as the next reply."""
    url = new_store(kind)
    charge = charging(f"{url}?init_command=SET wait_timeout=1")
    first, database = await charge("A"), sa.make_url(url).database
    sessions = f"SELECT id FROM information_schema.processlist WHERE db = '{database}'"
    await auntil(lambda: not server("mysql").admin(sessions))
    assert await charge("A") == first
    assert await charge("B") == await charge("B")
