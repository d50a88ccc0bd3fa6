"""A library that has renamed what we rely on is named in the error."""

import pytest
import sqlalchemy as sa

from onceward import ConfigurationError
from onceward.storage.sql.engines import kept_connections


def test_a_renamed_private_name_fails_loudly(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/a.db")
    del engine.pool._dialect, engine.pool._creator_arg
    with pytest.raises(ConfigurationError, match="version of sqlalchemy, which has no _creator"):
        kept_connections(engine, 1)
