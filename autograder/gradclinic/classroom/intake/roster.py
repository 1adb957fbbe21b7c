"""Reads a class list, from Canvas, Moodle or a spreadsheet, and finds an upload's student in it."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from .uploads import CANVAS, FOLDER, Upload

# Headings, without case, spaces or punctuation. Where several are present, the first one wins.
_HEADINGS = {
    "id": (
        "studentid",
        "sisuserid",
        "idnumber",
        "studentnumber",
        "sisid",
        "sisloginid",
        "username",
        "login",
        "netid",
        "id",
        "userid",
    ),
    "lms_id": (
        "lmsid",
        "lmsuserid",
        "canvasid",
        "canvasuserid",
        "moodleid",
        "participantid",
        "participant",
        "identifier",
    ),
    "name": ("name", "fullname", "studentname", "student"),
    "first_name": ("firstname", "givenname", "first"),
    "last_name": ("lastname", "surname", "familyname", "last"),
    "email": ("email", "emailaddress"),
    "sis_user_id": ("sisuserid",),
    "sis_login_id": ("sisloginid",),
    "section": ("section",),
}
_SEPARATORS = ",;\t|"
_LARGEST_BYTES = 20 * 1024**2
_HEADER_ROWS = 20


@dataclass(frozen=True)
class Person:
    id: str
    name: str = ""
    first_name: str = ""
    last_name: str = ""
    email: str = ""
    lms_id: str = ""
    sis_user_id: str = ""
    sis_login_id: str = ""
    section: str = ""


class Roster:
    def __init__(self, people: list[Person]) -> None:
        self.people = people
        self._index: dict[tuple[str, str], list[Person]] = {}
        for person in people:
            keys = {("lms", person.lms_id), *(("name", name) for name in _spellings(person))}
            ids = (person.id, person.sis_user_id, person.sis_login_id, person.email)
            for kind, key in keys | {("id", _folded(value)) for value in ids}:
                if key:
                    self._index.setdefault((kind, key), []).append(person)

    def matches(self, upload: Upload) -> list[Person]:
        """One person, nobody, or all who could be meant."""
        by_lms_id = self._index.get(("lms", upload.id), [])
        by_id = self._index.get(("id", _folded(upload.id)), [])
        by_name = self._index.get(("name", _letters(upload.name or upload.id)), [])
        if upload.origin == FOLDER:
            return [p for p in by_id if p.id == upload.id] or by_id or by_lms_id or by_name
        # Moodle numbers its participants anew for each assignment: a worksheet may be an old one.
        if upload.origin != CANVAS and by_name:
            return [p for p in by_name if p in by_lms_id or p in by_id] or by_name
        if upload.origin == CANVAS:
            by_name = [person for person in by_name if not person.lms_id]
        by_id = [person for person in by_id if not person.lms_id]
        return (
            by_lms_id
            or [p for p in by_name if p in by_id]
            or (by_name if len(by_name) == 1 else by_id or by_name)
        )


def read_roster(path: Path) -> Roster:
    try:
        with open(path, "rb") as file:
            raw = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"The roster {path} cannot be read: {error.strerror}.") from None
    if raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")) or len(raw) > _LARGEST_BYTES:
        raise ValueError(f"The roster {path} is a workbook, or over 20 MB. Save it as CSV.")
    people: dict[str, Person] = {}
    try:
        for line, row in _rows(_decode(raw)):
            if (person := _person(row, line)) is None:
                continue
            known = people.setdefault(person.id, person)  # one row for each section is no clash
            if (known.name, known.lms_id) != (person.name, person.lms_id):
                raise ValueError(f"line {line} gives the id {person.id!r} to a second student")
        if not people:
            raise ValueError("it lists no students")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"The roster {path} cannot be used: {error}.") from None
    return Roster(list(people.values()))


def _decode(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        pass
    western = raw.decode("cp1252", errors="replace")
    if not re.search(r"[^\0-\x7f]{3}|\ufffd", western):  # accents come alone or in pairs
        return western
    usual = ["cp1251", "cp932", "gb18030", "cp949", "big5", "cp1253", "cp1255", "cp1256"]
    guess = from_bytes(raw, cp_isolation=usual).best()
    return str(guess) if guess else western


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The header is the early row in which most headings are known, under any separator."""
    known = {heading for headings in _HEADINGS.values() for heading in headings}
    text = re.sub(r"\r\n?", "\n", text)
    best: tuple[int, str, int] = (0, ",", 0)
    for separator in _SEPARATORS:
        for number, row in zip(range(_HEADER_ROWS), _reader(text, separator), strict=False):
            count = len(known.intersection(map(_letters, row)))
            best = max(best, (count, separator, number), key=lambda found: found[0])
    if not best[0]:
        raise ValueError("it has no header row with a column such as id, student_id or ID")
    rows = enumerate(_reader(text, best[1]), 1)
    header = next([*map(_letters, row)] for line, row in rows if line > best[2])
    for line, row in rows:
        values = [_tidy(value) for value in row]
        if any(values[len(header) :]):
            raise ValueError(
                f"line {line} has more values than the header: quote names with commas"
            )
        if [*map(_letters, values)] != header:
            yield line, dict.fromkeys(header, "") | dict(zip(header, values, strict=False))


def _tidy(value: str) -> str:
    """Without stray spaces or marks, and with 12 where a spreadsheet has written 12.0."""
    value = " ".join(re.sub(r"[\0-\x1f\u200b\ufeff]|^```\w*$", " ", value).split())
    return re.sub(r"^(\d+)[.,]0$", r"\1", value)


def _reader(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _person(row: dict[str, str], line: int) -> Person | None:
    values = {
        field: next((row[heading] for heading in headings if row.get(heading)), "")
        for field, headings in _HEADINGS.items()
    }
    if not row.keys() & {*_HEADINGS["id"], *_HEADINGS["lms_id"]}:
        values["id"] = row.get("student") or values["email"]
        values["name"] = row.get("name") or row.get("fullname", "")
    elif "student" in row and "name" in row and values["id"] == row.get("id", ""):
        values["id"], values["lms_id"] = row["student"], values["lms_id"] or values["id"]
    elif "student" in row and not row.keys() & set(_HEADINGS["id"]) and " " not in row["student"]:
        values["id"] = row["student"]
    if not values["lms_id"] and (values["id"] != row.get("id") or "sisuserid" in row):
        values["lms_id"] = row.get("id", "")  # Canvas calls its own number just "ID"
    values["lms_id"] = re.sub(r"^\D+ (\d+)$", r"\1", values["lms_id"])  # "Participant 123"
    values["id"] = values["id"] or ("identifier" in row and values["email"]) or values["lms_id"]
    if values["name"] in ("Points Possible", "Student, Test") or not any(values.values()):
        return None
    if not values["id"]:
        if sum(map(bool, row.values())) == 1 and len(row) > 2 and not values["name"]:
            return None  # a remark below the table
        raise ValueError(f"line {line} has no id")
    if re.fullmatch(r"\d[.,]\d+E\+\d+", values["id"], re.I):
        raise ValueError(f"a spreadsheet has rounded the id on line {line} to {values['id']}")
    if not values["name"]:
        values["name"] = f"{values['first_name']} {values['last_name']}".strip()
    return Person(**values)


def _spellings(person: Person) -> set[str]:
    """Canvas writes a name as lastfirst, and Moodle as First Last."""
    words = re.split(r"[,\s]+", person.name)
    return {_letters("".join(words[n:] + words[:n])) for n in range(len(words))}


def _letters(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if c.isalnum())


def _folded(text: str) -> str:
    """A spreadsheet drops an id's leading zeros."""
    text = unicodedata.normalize("NFC", text).casefold()
    return (text.lstrip("0") or "0") if text.isdecimal() else text
