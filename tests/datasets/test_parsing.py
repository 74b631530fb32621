import json

import pytest
import yaml

from detector.config.data import DataConfig
from detector.config.keys import from_dict
from detector.datasets.parsing import MAX_NESTING, read_json, read_json_lines, read_text, read_xml, read_yaml
from detector.datasets.splits import load_splits
from detector.errors import UserError
from detector.portable.migration import migrated_run_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_short_files_are_read_exactly(write, encoding):
    for text in ("", "é", "°", "niño", "BMW\nAudi", "Größe\r\nÖl", "œuf – 5€", "кот", "0 .5 .5 1 1\r\n"):
        assert read_text(write("a.txt", text, encoding), None) == text


def test_a_named_encoding_wins_over_all_but_a_mark(write):
    assert read_text(write("a.txt", "猫", "gbk"), "GBK") == "猫"  # these two bytes are valid UTF-8 too
    assert read_text(write("a.txt", "猫", "utf-8-sig"), "gbk") == "猫"
    for encoding in ("gbk", "utf-16"):
        assert read_json(write("a.json", ["猫"], encoding), "gbk") == ["猫"]
        assert read_xml(write("a.xml", '<?xml version="1.0" encoding="utf-8"?><a>猫</a>', encoding), "gbk").text == "猫"


@pytest.mark.parametrize(
    ("name", "encoding"), [("кот", "cp1251"), ("小狗", "gbk"), ("café", "cp1252"), ("é", "utf-16"), ("ab", "utf-16-le")]
)
def test_other_text_is_refused_until_the_key_names_it(write, name, encoding):
    path = write("a.txt", name, encoding)
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8 text.*\nSet data\.encoding"):
        read_text(path, None)
    assert read_text(path, encoding) == name


@pytest.mark.parametrize(("read", "text"), [(read_json, '["кот"]'), (read_xml, "<a>кот</a>"), (read_yaml, "a: кот")])
def test_no_format_guesses(write, read, text):
    with pytest.raises(UserError, match=r"labels is not UTF-8 text\.\nSet data\.encoding"):
        read(write("labels", text, "cp1251"), None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_says_its_own_encoding(write, encoding):
    path = write("a.json", {"name": "∢孛"}, encoding)  # in UTF-16, the bytes of a quote and a bracket
    assert [(1, read_json(path, None))] == list(read_json_lines(path, None)) == [(1, {"name": "∢孛"})]


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [("gbk", "gbk"), ("windows-1251", "cp1251"), ("utf-16", "utf-16"), ("utf-16", "utf-8"), ("utf-8", "utf-16-be")],
)
def test_xml_says_its_own_encoding(write, declared, encoding):
    path = write("a.xml", f"<?xml version='1.0' encoding='{declared}'?><a>кот</a>", encoding)
    assert read_xml(path, None).text == "кот"


def test_a_stored_run_reads_its_files_as_it_did(trained, write, write_voc, write_yolo, load, tmp_path):
    for number, encoding in enumerate(["cp1252", "utf-8", "utf-16"]):
        write(f"set{number}/classes.txt", "carré\n", encoding), write_yolo(f"set{number}/a")
    write_voc("set3/a", "貓")
    write("set3/a.xml", '<?xml version="1.0" encoding="big5"?>' + read_text(tmp_path / "set3/a.xml", None), "big5")
    stored = yaml.safe_load((trained.parent / "config.yaml").read_bytes())
    stored["data"] |= {"root": str(tmp_path), "train": ("set0", "set1", "set2", "set3"), "val": None}
    data = from_dict(DataConfig, migrated_run_config(stored, tmp_path)["data"])
    assert load_splits(data, 0).train.classes == ("carré", "貓")
    with pytest.raises(UserError, match=r"data\.encoding"):
        load("set0")


def test_a_stored_runs_named_encoding_still_yields_to_a_mark(write, tmp_path):
    stored = migrated_run_config({"format_version": 3, "data": {"encoding": "GBK"}}, tmp_path)
    for encoding in ("gbk", "utf-16", "utf-8-sig"):
        assert read_text(write("a.txt", "猫", encoding), DataConfig(**stored["data"]).encoding) == "猫"


def nested(depth, language):
    return "<a>" * depth + "</a>" * depth if language == "xml" else "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("read", "language"),
    [(read_json, "json"), (lambda *file: list(read_json_lines(*file)), "json"), (read_xml, "xml"), (read_yaml, "yaml")],
)
def test_the_limit_on_nesting(write, read, language):
    assert len(read(write("a", nested(MAX_NESTING, language)), None)) == 1
    for depth in (MAX_NESTING + 1, 100_000):
        with pytest.raises(UserError, match="nested more than 100 levels"):
            read(write("a", nested(depth, language)), None)


def test_brackets_in_strings_are_no_nesting(write):
    content = ["\\", "[" * 200, '"', "{" * 200, "", "\n", "[" * 200]
    assert read_json(write("a.json", content), None) == content
    with pytest.raises(UserError, match="nested"):
        read_json(write("a.json", f'[{json.dumps(content)}, "{"]" * 200}", {nested(100, "json")}]'), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &a [*a]", "nested"),
        ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(100)), "nested"),
        ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "100,000 values"),
    ],
    ids=["itself", "a chain", "doubling"],
)
def test_an_alias_counts_as_what_it_stands_for(write, text, message):
    assert read_yaml(write("a.yaml", "train: &a [x, y]\nval: *a"), None)["val"] == ["x", "y"]
    with pytest.raises(UserError, match=message):
        read_yaml(write("a.yaml", text), None)


def test_xml_entities_do_not_multiply(write):
    entities = "".join(f'<!ENTITY a{i + 1} "{f"&a{i};" * 10}">' for i in range(10))
    with pytest.raises(UserError, match="not valid XML"):
        read_xml(write("a.xml", f'<!DOCTYPE a [<!ENTITY a0 "x">{entities}]><a>&a10;</a>'), None)


@pytest.mark.parametrize("name", ["gkb", "base64"])
def test_a_name_that_is_no_encoding(name):
    with pytest.raises(UserError, match=f"data.encoding: '{name}'"):
        DataConfig(encoding=name)


def test_the_key_reaches_class_lists(write, write_image, load):
    write("classes.txt", "猫\n狗", "gbk"), write("a.txt", "0 .5 .5 1 1"), write_image("a.png")
    assert load(".", encoding="gbk").train.classes == ("猫", "狗")
