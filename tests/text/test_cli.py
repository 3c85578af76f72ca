"""The `hf-paged` command."""

import pytest

from hf_paged.cli import main
from tests.support.models import byte_tokenizer, text_model


@pytest.fixture
def folder(tmp_path):
    text_model(max_position_embeddings=1024).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


def test_demo(folder, capsys):
    assert main(["demo", "--model", folder, "--max-new-tokens", "4", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "24 of 24 texts are identical" in output
    assert "route continuous, backend cpu" in output


def test_check(folder, capsys):
    assert main(["check", folder, "--device", "cpu"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "route continuous backend cpu" in output
    assert "result matches stock" in output


def test_a_folder_with_no_model(tmp_path, capsys):
    assert main(["check", str(tmp_path)]) == 2
    assert "cannot load" in capsys.readouterr().err
