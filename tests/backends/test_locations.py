from harness.backends.export import locations


def test_a_subgraphs_own_file_is_never_the_source_line(tmp_path):
    users, generated = tmp_path / "net.py", tmp_path / "subgraph-3" / "model.py"
    generated.parent.mkdir()
    users.touch()
    generated.touch()
    assert locations.line_among([(str(users), 7), (str(generated), 2)]) == f"{users}:7"
    assert locations.line_among([(str(generated), 2)]) is None
