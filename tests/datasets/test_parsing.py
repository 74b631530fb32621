import pytest

from detector.config.data import DataConfig
from detector.datasets.parsing import read_json, read_text
from detector.errors import UserError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_short_files_are_read_exactly(write, caplog, encoding):
    for text in ("", "é", "°", "niño", "BMW\nAudi", "Größe\r\nÖl", "œuf – 5€", "0 .5 .5 1 1\r\n\x1a"):
        if not (text.startswith("œ") and encoding.endswith(("le", "be"))):  # unmarked, it must start within Latin-1
            assert read_text(write("a.txt", text, encoding), None) == text
    assert not caplog.records


def test_a_named_encoding_wins_over_all_but_a_mark(write):
    assert read_text(write("a.txt", "猫", "gbk"), "GBK") == "猫"  # these two bytes are valid UTF-8 too
    assert read_text(write("a.txt", "猫", "utf-16"), "gbk") == "猫"
    assert read_json(write("a.json", ["猫"], "gbk"), "gbk") == ["猫"]


@pytest.mark.parametrize(("data", "encoding"), [(b"caf\xe9\n", "gbk"), (b"a\x81\x8d", None)])
def test_bytes_that_do_not_fit_name_the_file_and_the_key(tmp_path, data, encoding):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(UserError, match=r"a\.txt is not .* text\. Set data\.encoding"):
        read_text(tmp_path / "a.txt", encoding)


@pytest.mark.parametrize("name", ["gkb", "base64"])
def test_a_name_that_is_no_encoding(name):
    with pytest.raises(UserError, match=f"data.encoding: '{name}'"):
        DataConfig(encoding=name)


def test_the_key_reaches_class_lists(write, write_image, load):
    write("classes.txt", "猫\n狗", "gbk"), write("a.txt", "0 .5 .5 1 1"), write_image("a.png")
    assert load(".", encoding="gbk").train.classes == ("猫", "狗")
