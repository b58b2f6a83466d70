"""Texts and labels, as people save them."""

import pytest

from harness import BadInput
from harness.data import label_tables, tables

ROWS = [("a café, too", "good"), ('the "cat"', "bad")]
CLEAN = 'text,label\n"a café, too",good\n"the ""cat""",bad\n'


def labelled(path):
    texts = tables.texts(path)
    truth = label_tables.read(path, list(texts), texts).truth
    return [(text, truth[name]) for name, text in texts.items()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN.encode()),
        ("a.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CLEAN.replace("\n", "\r").encode()),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", f"\ufeff{CLEAN}".encode("utf-16-be")),
        ("a.csv", 'sep=;\nReviews, 2026\n\n Sentence ;Label;\na café, too;good;\n;;\n"the ""cat""";bad;'.encode()),
        ("a.csv", ',label,text\n0,good,"a café, too"\n1,bad,"the ""cat"""\n'.encode()),
        ("a.tsv", 'sentence\tlabel\na café, too\tgood\nthe "cat"\tbad\n'.encode()),
        ("a.jsonl", b'{"text": "a caf\\u00e9, too", "label": "good"}\r\n\r\n{"label": "bad", "text": "the \\"cat\\""}'),
    ],
)
def test_a_table_as_it_is_saved_gives_the_clean_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert labelled(tmp_path / name) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["a", "é", "猫", "кот", "5 €", "scraped \ufffd text"])
def test_a_short_text_is_read_exactly(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert tables.texts(path) == {"line 1": text}


def test_a_text_file_has_a_text_on_each_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("one\r\n\r\n two\u2028too \r\n".encode("utf-8-sig"))
    assert tables.texts(path) == {"line 1": "one", "line 3": "two\u2028too"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 2, is not in UTF-8"),
        ("a.txt", "tea\ncafé".encode("cp1252"), "line 2, is not in UTF-8"),
        ("a.txt", "tea\n".encode("utf-16-le"), "line 1, holds a null character"),
        ("a.txt", "tea\n".encode("utf-32"), "line 1, holds a null character"),
        ("a.csv", b"body,stars\nfine,3\n", "no column 'text', 'file' or 'label', only 'body', 'stars'"),
        ("a.csv", b"text,sentence,label\na,b,c\n", "may be 'text' or 'sentence'"),
        ("a.csv", b"text,label\nfine, really,good\n", "line 2, has 3 cells for 2 columns"),
        ("a.csv", b'text,label\n"open,good\nnext,bad\n', "from line 2 on"),
        ("a.csv", b"text\nfine\n", "no column 'label'"),
        ("a.csv", b"", "is empty"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": ', "line 2, is not JSON"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        labelled(tmp_path / name)


def test_labels_find_their_files_by_the_end_of_the_path(tmp_path):
    (path := tmp_path / "labels.csv").write_text("File name,class\nC:\\set\\val\\1.jpg,cat\n2,dog\ngone.jpg,cat\n")
    labels = label_tables.read(path, ["train/1.jpg", "val/1.jpg", "val/2.png"], None)
    assert (labels.truth, labels.absent) == ({"val/1.jpg": "cat", "val/2.png": "dog"}, ["gone.jpg"])
    with pytest.raises(BadInput, match=r"may be a/2\.png or b/2\.png"):
        label_tables.read(path, ["a/2.png", "b/2.png"], None)


def test_a_whole_path_wins_over_the_end_of_a_longer_path(tmp_path):
    (path := tmp_path / "labels.csv").write_text("file,label\n1.jpg,cat\nold/1.jpg,dog\n")
    assert label_tables.read(path, ["1.jpg", "old/1.jpg"], None).truth == {"1.jpg": "cat", "old/1.jpg": "dog"}


def test_labels_go_by_order_only_within_one_file_of_as_many_examples(tmp_path):
    (path := tmp_path / "labels.csv").write_text("label\n1\n0\n")
    assert label_tables.read(path, ["a.npz[0]", "a.npz[1]"], None).truth == {"a.npz[0]": "1", "a.npz[1]": "0"}
    for names, message in ((["a.npz[0]"], "2 rows for 1 examples"), (["a.wav", "b.wav"], "needs a column 'file'")):
        with pytest.raises(BadInput, match=message):
            label_tables.read(path, names, None)
