import pytest
from support import COURSE

from gradclinic.authoring.site.__main__ import build_site
from gradclinic.authoring.site.links import broken_links


def test_links_to_missing_files_and_anchors_are_found(tmp_path):
    (tmp_path / "b c.html").write_text('<h1 id="here">')
    links = ["b%20c.html#here", "b%20c.html#gone", "gone.png", "#", "https://example.org/x"]
    (tmp_path / "a.html").write_text("".join(f'<a href="{link}">' for link in links))
    assert broken_links(tmp_path) == ["a.html: b%20c.html#gone", "a.html: gone.png"]


@pytest.mark.slow
def test_the_site_has_every_module():
    build_site(COURSE, quick=True)
    site = COURSE.root / "build" / "site"
    for module in COURSE.modules:
        assert "_images/" in (site / "course" / f"{module}.html").read_text()
        assert (site / "slides" / f"{module}.html").is_file()
        assert "A worked solution" in (site / "notebooks" / f"{module}.ipynb").read_text()
        assert f"course/{module}" in (site / "searchindex.js").read_text()
