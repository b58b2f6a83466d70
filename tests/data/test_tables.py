"""Texts and labels, as people save them."""

import pytest

from harness import BadInput
from harness.data import label_tables, limits, tables

ROWS = [("a café, too", "good"), ('the "cat"', "bad")]
CLEAN = 'text,label\n"a café, too",good\n"the ""cat""",bad\n'


def labelled(path):
    texts = tables.texts(tables.read(path))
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
    assert tables.texts(tables.read(path)) == {"line 1": text}


def test_a_text_file_has_a_text_on_each_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("one\r\n\r\n two\u2028too \r\n".encode("utf-8-sig"))
    assert tables.texts(tables.read(path)) == {"line 1": "one", "line 3": "two\u2028too"}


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
        ("a.csv", b'text,label\n"open,good\nnext,bad\n', "close any open quote"),
        ("a.csv", b"text\nfine\n", "no column 'label'"),
        ("a.csv", b"", "is empty"),
        ("a.csv", b"great film,positive\nsend the invoice,document\nthe bill,invoice\n", "in a header row at the top"),
        ("a.csv", b"send the invoice,document\nthe bill,invoice\n", "may be a header or a row of data"),
        ("a.csv", b"thanks,document\nhello,other\nbill,document\n", "may be a header or a row of data"),
        ("a.csv", b"hello\nreview\nworld\n", "in a header row at the top"),
        ("a.csv", b'text,label\n"open,good\nsay "no" then,bad\n', "at or before line 3"),
        ("a.tsv", b'text\n"one\ntwo"\n', "line 2, opens a quote"),
        ("a.jsonl", b'{"prompt": [{"role": "user", "content": "Why?"}]}', "line 1, has a list as its 'prompt'"),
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


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "a.tsv",
            'sentence\tlabel\n"I loved it\t1\nboring\t0\nthe end"\t1\n',
            {2: '"I loved it', 3: "boring", 4: 'the end"'},
        ),
        ("a.tsv", 'text\tlabel\n"Great" film\t1\n', {2: '"Great" film'}),
        ("a.tsv", 'text\tlabel\n"two\nlines"\t1\n"a ""b"""\t0\n', {2: "two\nlines", 4: 'a "b"'}),
        ("a.tsv", "text\nA fine film, well acted\nDull\n", {2: "A fine film, well acted", 3: "Dull"}),
        ("a.csv", 'text\nFine, well acted\n\n"Dull, too"\ntext\n', {2: "Fine, well acted", 4: "Dull, too", 5: "text"}),
        ("a.csv", "id,text\n1,NA\n2,null\n3,007\n", {2: "NA", 3: "null", 4: "007"}),
        ("a.csv", f"text,label\n{'a' * 200_000},1\n", {2: "a" * 200_000}),
    ],
    ids=range(7),
)
def test_a_table_gives_its_own_rows(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    assert tables.texts(tables.read(tmp_path / name)) == {f"line {line}": text for line, text in texts.items()}


def truth_of(folder, data, labels):
    """Return each text's label. `data` is the name and the content of the file of texts."""
    (folder / data[0]).write_text(data[1])
    (folder / "labels.csv").write_text(labels)
    texts = tables.texts(tables.read(folder / data[0]))
    truth = label_tables.read(folder / "labels.csv", list(texts), texts, folder / data[0]).truth
    return {texts[name]: label for name, label in truth.items()}


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (("a.csv", "id,text\n7,one\n3,two\n"), "ID,label\n3,b\n7,a\n"),
        (("a.csv", ",id,text\n0,7,one\n1,3,two\n"), ",id,label\n0,3,b\n1,7,a\n"),
        (("a.jsonl", '{"id": 7, "text": "one"}\n{"id": 3, "text": "two"}'), "id,label\n3,b\n7,a\n"),
        (("a.txt", "one\n\ntwo\n"), "id,label\n1,a\n2,b\n"),
        (("a.csv", "text,day\none,1\n,1\ntwo,1\n"), "label\na\nc\nb\n"),
    ],
)
def test_labels_go_by_a_shared_key_and_otherwise_by_order(tmp_path, data, labels):
    assert truth_of(tmp_path, data, labels) == {"one": "a", "two": "b"}


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (("a.txt", "one\ntwo\n"), "id,label\n2,b\n1,a\n", "the column 'id' may say"),
        (("a.txt", "one\ntwo\n"), ",label\n1,b\n0,a\n", "may say which example"),
        (("a.csv", "review_id,text\n2,two\n1,one\n"), "id,label\n1,a\n2,b\n", "the column 'review_id' may say"),
        (("a.txt", "one\n\ntwo\nthree\n"), "label\na\nb\n\nc\n", "blank rows in different places"),
    ],
)
def test_an_order_that_may_be_wrong_is_refused(tmp_path, data, labels, message):
    with pytest.raises(BadInput, match=message):
        truth_of(tmp_path, data, labels)


def test_files_are_matched_by_a_key_and_never_by_their_order(tmp_path):
    texts = {f"{number}.txt": "a film" for number in ("1", "10", "2")}
    (path := tmp_path / "labels.csv").write_text("id,label\n1,a\n2,b\n10,c\n")
    assert label_tables.read(path, list(texts), texts).truth == {"1.txt": "a", "2.txt": "b", "10.txt": "c"}
    for content in ("label\na\nb\nc\n", "stars,label\n1,a\n2,b\n10,c\n"):
        path.write_text(content)
        with pytest.raises(BadInput, match="needs a column 'file'"):
            label_tables.read(path, list(texts), texts)


def test_a_no_break_space_matches_a_plain_one(tmp_path):
    (path := tmp_path / "labels.csv").write_text("file,label\nshot 1.png,red\nshot 2.png,blue\n")
    names = ["shot\xa01.png", "shot\u202f2.png"]
    assert label_tables.read(path, names).truth == dict(zip(names, ("red", "blue"), strict=True))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_too_much_is_refused_before_it_is_read(tmp_path, monkeypatch, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(30 * 10**9)
    with pytest.raises(BadInput, match="beyond the limit of 250 MB"):
        tables.texts(tables.read(tmp_path / name))
    monkeypatch.setattr(limits, "MOST_EXAMPLES", 5)
    (tmp_path / name).write_text('"text"\n' * 7)
    with pytest.raises(BadInput, match="more than 5 examples"):
        tables.texts(tables.read(tmp_path / name))
