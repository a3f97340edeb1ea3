import dask.dataframe as dd
import pytest

from tests.engine.shuffled_frames import FRAME


@pytest.fixture(params=["local", "cluster"])
def source(request, tmp_path):
    """`FRAME` from six Parquet files, which Dask merges differently for each set of columns."""
    dd.from_pandas(FRAME, 6).to_parquet(tmp_path)
    if request.param == "cluster":
        request.getfixturevalue("on_cluster")
    return dd.read_parquet(tmp_path)
