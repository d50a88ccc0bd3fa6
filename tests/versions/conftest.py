import pytest

from tests.support import stores
from tests.support.tables import Base, engine_for
from tests.versions.helpers import SETUPS


@pytest.fixture(scope="module", params=SETUPS)
def setup(request, server, tmp_path_factory):
    kind, _, level = request.param.partition(" ")
    with stores.empty(kind, server, tmp_path_factory.mktemp("versions")) as url:
        engine = engine_for(stores.with_driver(url), level)
        Base.metadata.create_all(engine)
        yield engine, (stores.with_driver(url), level)
        engine.dispose()


@pytest.fixture
def engine(setup):
    with setup[0].begin() as db:
        for table in reversed(Base.metadata.sorted_tables):
            db.execute(table.delete())
    return setup[0]
