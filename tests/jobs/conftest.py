import pytest

from hf_paged.cli import main
from tests.jobs.support import read
from tests.support.models import byte_tokenizer, text_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    text_model().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def run(model, tmp_path, capsys):
    def run(content, *flags, name="in.jsonl", status=0, model=model, out="out.jsonl"):
        source, target = tmp_path / name, tmp_path / out
        if content is not None:
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        assert main(["generate", str(model), str(source), str(target), "--max-new-tokens", "5", *flags]) == status
        run.said = capsys.readouterr().err
        return run.said if status else read(target)

    return run
