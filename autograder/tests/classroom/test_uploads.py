"""Whose each file is: downloads, folders and rosters."""

import zipfile

import pytest
from classroom.kit import FILE, MODULE, write_files, write_zip

from gradclinic.classroom import limits
from gradclinic.classroom.folders import folder_name
from gradclinic.classroom.intake.roster import read_roster
from gradclinic.classroom.intake.uploads import CANVAS, FOLDER, MOODLE, Upload, open_batch

LAYOUTS = {
    "Canvas": (
        ["onesample_11_901_a.ipynb", "two_sample_LATE_12_902_04_1_b.ipynb", "three_13_text.html"],
        {"11": ["a.ipynb"], "12": ["04_1_b.ipynb"], "13": ["text.html"]},
    ),
    "Canvas, handed in again": (
        ["one_11_901_a.ipynb", "one_11_950_a-1.ipynb", "one_11_902_b.ipynb"],
        {"11": ["a-1.ipynb", "b.ipynb"]},
    ),
    "Moodle": (
        [
            "Sample, Zoë_21_assignsubmission_file_/a.ipynb",
            "样本 学生_22_assignsubmission_file/b.ipynb",
            "Sample_Three_23_assignsubmission_file_c_1_2_d.ipynb",
        ],
        {"21": ["a.ipynb"], "22": ["b.ipynb"], "23": ["c_1_2_d.ipynb"]},
    ),
    "students": ([f"s1/{FILE}", "s 2/deep/b.ipynb"], {"s1": [FILE], "s 2": ["b.ipynb"]}),
    "one student": ([f"s1/{FILE}", "s1/data/x.csv"], {"s1": [FILE, "x.csv"]}),
    "nbgrader": ([f"s1/{MODULE}/{FILE}", "s1/05_recurrent_state/b.ipynb"], {"s1": [FILE]}),
}


@pytest.mark.parametrize("packing", ["folder", "zip", "zip of a folder"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_file_finds_its_student(layout, packing, tmp_path):
    names, expected = LAYOUTS[layout]
    prefix = "week 4/" if packing == "zip of a folder" else ""
    files = {prefix + name: b"{}" for name in names} | {"__MACOSX/s1/._x": b"", ".DS_Store": b""}
    source = (write_files if packing == "folder" else write_zip)(tmp_path / "input", files)
    with open_batch(source, MODULE) as batch:
        assert {u.id: [file.name for file in u.files] for u in batch.uploads} == expected
        assert batch.strays == []


def test_an_empty_folder_in_a_zip_is_a_student(tmp_path):
    files = {"week 4/": b"", "week 4/s1/": b"", f"week 4/s2/{FILE}": b"{}"}
    with open_batch(write_zip(tmp_path / "in.zip", files), MODULE) as batch:
        assert {upload.id: len(upload.files) for upload in batch.uploads} == {"s1": 0, "s2": 1}


def test_paths_and_links_cannot_leave_their_folder(tmp_path):
    outside = [
        "../out.ipynb",
        "/abs/out.ipynb",
        "s1/../../out.ipynb",
        "..\\out.ipynb",
        "C:/x/y.ipynb",
    ]
    archive = write_zip(tmp_path / "in.zip", dict.fromkeys([*outside, f"s2/{FILE}"], b"{}"))
    with open_batch(archive, MODULE) as batch:
        assert {u.id: bool(u.files[0].refusal) for u in batch.uploads} == {"s1": True, "s2": False}
        assert len(batch.strays) == 4
    (tmp_path / "class" / "s1").mkdir(parents=True)
    (tmp_path / "class" / "s1" / FILE).symlink_to(archive)
    with open_batch(tmp_path / "class", MODULE) as batch, pytest.raises(ValueError, match="link"):
        batch.uploads[0].files[0].read()
    assert "/" not in folder_name("../s1") and folder_name("..") != ".."


def test_an_archive_past_the_limit_is_refused_from_its_index(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for number in range(limits.ARCHIVE_BYTES // limits.FILE_BYTES + 1):
            archive.writestr(f"s{number}/{FILE}", b"")
            archive.filelist[-1].file_size = limits.FILE_BYTES
    with pytest.raises(ValueError, match="The limits are"), open_batch(tmp_path / "in.zip", MODULE):
        pass


@pytest.mark.parametrize(
    ("encoding", "separator", "name"),
    [
        ("utf-8", ",", "Sample, Zoë"),
        ("utf-8-sig", ";", "样本, 学生"),
        ("utf-16", "\t", "Образец, Студент"),
        ("utf-16-le", ",", "Sample, Zoë"),
        ("cp1252", ";", "Échantillon, Zoë"),
        ("cp1251", "|", "Образец, Студент Первый"),
    ],
)
def test_a_roster_in_any_usual_form(encoding, separator, name, tmp_path):
    rows = [
        ["Class list"],
        [],
        ["Student ID", "Full name"],
        ["007", f'"{name}"'],
        ["", ""],
        ["s2", "B"],
    ]
    text = "\r\n".join(map(separator.join, rows))
    (tmp_path / "roster.csv").write_bytes(text.encode(encoding))
    people = read_roster(tmp_path / "roster.csv").people
    assert [(person.id, person.name) for person in people] == [("007", name), ("s2", "B")]


CANVAS_EXPORT = """\
Student,ID,SIS User ID,SIS Login ID,Section,Quiz (7)
,,,,,Manual Posting
    Points Possible,,,,,10
"One, Sample",11,s1,login1,A,3
"One, Sample",12,s2,login2,A,4
"Student, Test",13,,abcdef,A,
"""
WORKSHEET = "Identifier,Full name,Email address,Grade\nParticipant 21,Sample One,s1@example.org,\n"
PLAIN = "id,first_name,last_name\ns1,Zoë,Sample\n21,Twin,Sample\n22,Twin,Sample\n"


@pytest.mark.parametrize(
    ("roster", "upload", "ids"),
    [
        (CANVAS_EXPORT, Upload(CANVAS, "12", "onesample"), ["s2"]),
        (CANVAS_EXPORT, Upload(CANVAS, "99", "onesample"), []),
        (CANVAS_EXPORT, Upload(FOLDER, "LOGIN1"), ["s1"]),
        (WORKSHEET, Upload(MOODLE, "21", "Sample One"), ["s1@example.org"]),
        (WORKSHEET, Upload(MOODLE, "87", "Sample One"), ["s1@example.org"]),
        (PLAIN, Upload(CANVAS, "5", "samplezoe"), ["s1"]),
        (PLAIN, Upload(CANVAS, "22", "sampletwin"), ["22"]),
        (PLAIN, Upload(MOODLE, "21", "Zoe\u0308 Sample"), ["s1"]),
        (PLAIN, Upload(MOODLE, "5", "Twin Sample"), ["21", "22"]),
        ("student,lms_id\ns1,11.0\n", Upload(CANVAS, "11", "x"), ["s1"]),
    ],
)
def test_a_roster_maps_ids(roster, upload, ids, tmp_path):
    (tmp_path / "roster.csv").write_text(roster, encoding="utf-8")
    assert [person.id for person in read_roster(tmp_path / "roster.csv").matches(upload)] == ids


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no header"),
        (b"s1,A\ns2,B\n", "no header"),
        (b"id,name\n", "no students"),
        (b"id,name\ns1,A\ns1,B\n", "line 3 gives the id 's1' to a second student"),
        (b"id,name\ns1,Sample, One\n", "line 2 has more values"),
        (b"id,name\n,A\n", "line 2 has no id"),
        (b"id,name\n1.23E+11,A\n", "rounded the id"),
        (b"PK\3\4", "Save it as CSV"),
    ],
)
def test_a_roster_that_cannot_be_trusted_is_refused(content, cause, tmp_path):
    (tmp_path / "roster.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_roster(tmp_path / "roster.csv")
