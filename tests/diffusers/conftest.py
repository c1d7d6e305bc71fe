import pytest

from ringlet.cli.generate.built_in import built_in_pipeline


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folders of saved pipelines, by their number of heads."""
    folders = {heads: str(tmp_path_factory.mktemp("flux")) for heads in (3, 4)}
    for heads, folder in folders.items():
        built_in_pipeline(heads).save_pretrained(folder)
    return folders
