import re
from itertools import combinations

import pytest
from matplotlib.text import Text


def middle(label):
    """The height that a text was centred on, whatever its size."""
    return label.get_position()[1] - label.get_fontsize() / 2


class Reading:
    """What a drawn figure says and where, measured by matplotlib's own renderer."""

    def __init__(self, figure):
        self.figure = figure
        figure.draw_without_rendering()
        unused_ticks = {
            label
            for axes in figure.axes
            for axis in (axes.xaxis, axes.yaxis)
            for tick in axis.majorTicks
            if not min(axis.get_view_interval()) <= tick.get_loc() <= max(axis.get_view_interval())
            for label in (tick.label1, tick.label2)
        }
        self.labels = [
            label
            for label in figure.findobj(Text)
            if label.get_visible() and label.get_text() and label not in unused_ticks
        ]
        self.texts = [label.get_text() for label in self.labels]

    def shapes(self, role):
        return [artist for artist in self.figure.artists if artist.get_gid() == role]

    def inside(self, role):
        """The texts within each box of that role, from the top down and then left to right."""
        placed = sorted(self.labels, key=lambda label: round(middle(label), 1))
        centres = [
            (label.get_text(), label.get_window_extent().corners().mean(0)) for label in placed
        ]
        boxes = [shape.get_window_extent() for shape in self.shapes(role)]
        return [[text for text, centre in centres if box.contains(*centre)] for box in boxes]

    @property
    def cards(self):
        return self.inside("operation")

    def line_of(self, text):
        """Every text at the height of the first one that matches."""
        height = next(t for t in self.labels if re.fullmatch(text, t.get_text())).get_position()[1]
        return [t.get_text() for t in self.labels if abs(t.get_position()[1] - height) < 9.5]

    def assert_legible(self):
        texts = [(t.get_text(), t.get_window_extent().padded(-1)) for t in self.labels]
        boxes = [
            (role, shape.get_window_extent())
            for role in ("operation", "leaves", "moment")
            for shape in self.shapes(role)
        ]
        page = self.figure.bbox
        assert page.width <= 900
        assert min(label.get_fontsize() for label in self.labels) >= 7.5
        for name, box in texts + boxes:
            assert page.contains(*box.min) and page.contains(*box.max), f"{name} is clipped"
        for group in (texts, boxes):
            for (first, a), (second, b) in combinations(group, 2):
                assert not a.overlaps(b), f"{first} overlaps {second}"
        for _, box in boxes:
            for name, text in texts:
                whole = box.contains(*text.min) and box.contains(*text.max)
                assert whole or not box.overlaps(text), f"{name} crosses the edge of a box"
        for wire in self.shapes("wire"):
            path = wire.get_transform().transform_path(wire.get_path())
            for role, box in boxes:
                assert not path.intersects_bbox(box.padded(-1), filled=False), f"wire over {role}"


@pytest.fixture
def read():
    """Reads a figure, and fails if anything in it is clipped, overlapped or tiny."""

    def read(figure):
        reading = Reading(figure)
        reading.assert_legible()
        return reading

    return read
