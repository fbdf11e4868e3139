import pytest

from forebay import ConfigError
from forebay._tune.script import parse_script, read_script


def texts(script):
    return [(each.line, each.text) for each in script.statements]


def test_a_file_as_an_editor_saves_it(tmp_path):
    text = "\ufeff-- it's a café\nBEGIN;\n\n"
    text += "select ';', $a$;'$a$ /* ; */\n  from é;;\nTABLE t -- end\n;COMMIT; -- done"
    (tmp_path / "a.sql").write_bytes(text.replace("\n", "\r\n").encode())
    script = read_script(tmp_path / "a.sql", "postgresql", writes=False)
    assert texts(script) == [(4, "select ';', $a$;'$a$ /* ; */\n  from é"), (6, "TABLE t")]


def test_the_quotes_and_comments_of_mysql():
    script = parse_script("# it's\nselect 'a\\';', `b;`; select /*+ no_icp(t) */ 2", "mysql", writes=False)
    assert texts(script) == [(2, "select 'a\\';', `b;`"), (2, "select /*+ no_icp(t) */ 2")]


@pytest.mark.parametrize(
    ("text", "commits"),
    [("delete from t", True), ("begin; delete from t; end", True), ("begin; delete from t; rollback", False)],
)
def test_the_files_own_ending_is_kept(text, commits):
    assert parse_script(text, "postgresql", writes=True).commits is commits


@pytest.mark.parametrize(
    ("family", "text", "message"),
    [
        ("postgresql", "-- nothing\n;", "no statement"),
        ("postgresql", "select 1;\ncommit;\nselect 2", "line 2 .* remove COMMIT"),
        ("postgresql", "begin read write; select 1", "remove BEGIN"),
        ("postgresql", "select 1; commit and chain", "remove COMMIT"),
        ("postgresql", "set transaction read write; select 1", "SET of TRANSACTION"),
        ("postgresql", 'set "transaction_read_only" = off', "SET of TRANSACTION_READ_ONLY"),
        ("postgresql", "Отчёт за год", "cannot start with 'Отчёт'"),
        ("postgresql", "reset all", "cannot start with 'reset'"),
        ("postgresql", "prepare transaction 'x'", "cannot start with"),
        ("postgresql", "copy t to '/tmp/t'", "cannot start with"),
        ("postgresql", "update t set a = 1", "--allow-writes"),
        ("postgresql", "select 1;\n\\set id random(1, 9)", "line 2 .* backslash command"),
        ("postgresql", "select 1;\n\nselect 'a", "line 3 .* not closed"),
        ("mysql", "call transfer()", "--allow-writes"),
        ("mysql", "set @a = 1", "--allow-writes"),
        ("mysql", "select 1 into outfile 'x'", "--allow-writes"),
        ("mysql", "select 'a\\' into outfile \"x\" -- '", "--allow-writes"),
        ("mysql", "select 1 /*! into outfile 'x' */", "would run this comment"),
    ],
)
def test_what_is_refused(family, text, message):
    with pytest.raises(ConfigError, match=message):
        parse_script(text, family, writes=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [("select 1".encode("utf-16"), "UTF-8"), (b"-" * 2**20 + b"-", "1 MiB"), (None, "No such file")],
    ids=["utf-16", "large", "missing"],
)
def test_a_file_that_cannot_be_read(tmp_path, content, message):
    if content:
        (tmp_path / "a.sql").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_script(tmp_path / "a.sql", "mysql", writes=False)
