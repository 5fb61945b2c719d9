import pytest

from refine3d.harness.data.folders import is_own, read_listing
from refine3d.harness.errors import UserError

TABLE = (
    "file,label,split,group\nscans/a.ply,NA,train,p1\nb.ply,03001627,train,\nc.ply,03001627,test,\nd é.ply,0,train,p1\n"
)
ROWS = [
    ("b.ply", "03001627", "train", None),
    ("c.ply", "03001627", "test", None),
    ("d é.ply", "0", "train", "p1"),
    ("scans/a.ply", "NA", "train", "p1"),
]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "scans").mkdir()
    for file, *_ in ROWS:
        (tmp_path / file).touch()

    def rows(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        listing = read_listing(tmp_path / "table.csv")
        assert all(entry.source == tmp_path / entry.id for entry in listing.entries)
        return [(entry.id, listing.classes[entry.label], entry.split, entry.group) for entry in listing.entries]

    return rows


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n").replace("/", "\\"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", ").replace("NA", '"NA"').replace("b.ply", "./b.ply"),
        TABLE.replace("file,label", "File ,LABEL").replace("test", "Testing").replace("0,train,p1", "0,train,P1"),
        "My scans,,,\n,,,\n" + TABLE + ",,,\n\n",
        TABLE.replace("train,\n", "train\n").replace(",train", ","),
        TABLE + "b.ply,03001627,train,\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == ROWS


def test_two_columns_will_do_and_others_are_named(read, capsys):
    rows = read(",Patient,label,file\n0,7,desk_lamp,c.ply\n1,7,Desk lamp,b.ply\n2,8,cup,scans/a.ply")
    assert [row[1:] for row in rows] == [("desk_lamp", "train", None)] * 2 + [("cup", "train", None)]
    assert "Not used in" in (said := capsys.readouterr().err) and ": patient." in said


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("test,", "test,p1", r"c\.ply.*group in test, but it is in train too"),
        ("b.ply", "b", "'b, 03001627.* names no file"),
        ("b.ply", "", "names no file"),
        ("NA", "", "a.ply.* has no label"),
        ("test", "holdout", "holdout.* needs train, val or test"),
        ("test", "", "c.ply.* needs train, val or test"),
        ("c.ply", "b.ply", "at odds with an earlier one"),
        ("c.ply,03001627", "c.ply,3001627", "'3001627' .* has no train shapes"),
        ("NA", "lamp, tall", "Expected 4 fields in line 2"),
        ("label", "class", "names the columns file and label"),
        ("group", "label", "two columns named label"),
        (TABLE, "file,label\n", "lists no files"),
        (TABLE, "", "Cannot read"),
    ],
)
def test_a_wrong_table_is_refused_with_the_cause(read, old, new, message):
    with pytest.raises(UserError, match=message):
        read(TABLE.replace(old, new))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_with_the_remedy(read, encoding):
    with pytest.raises(UserError, match="must be a UTF-8 CSV"):
        read(TABLE, encoding)


def test_a_missing_table_is_not_taken_for_a_data_sets_name(tmp_path):
    assert is_own(str(tmp_path / "gone.csv"))
    with pytest.raises(UserError, match="No such file"):
        read_listing(tmp_path / "gone.csv")
