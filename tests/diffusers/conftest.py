import pytest

from tests.support.flux import tiny_pipeline


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folders of saved pipelines, by their number of heads."""
    folders = {heads: str(tmp_path_factory.mktemp("flux")) for heads in (3, 4)}
    for heads, folder in folders.items():
        tiny_pipeline(heads).save_pretrained(folder)
    return folders
