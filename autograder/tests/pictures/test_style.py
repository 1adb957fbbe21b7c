import io
import warnings
from types import SimpleNamespace

import matplotlib
import matplotlib.image
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from IPython.core.pylabtools import select_figure_formats
from matplotlib._pylab_helpers import Gcf

from gradclinic.pictures import draw_gradients, draw_graph, new_figure, png_bytes


def gradients(name="w", **options):
    return draw_gradients({name: torch.ones(2)}, {name: -torch.ones(2)}, **options)


@pytest.mark.parametrize("pyplot_in_use", [False, True])
def test_a_notebook_gets_one_png_at_the_picture_s_own_size(pyplot_in_use):
    picture, formatter = gradients(), DisplayFormatter()
    if pyplot_in_use:
        select_figure_formats(SimpleNamespace(display_formatter=formatter), {"png"})
    data, metadata = formatter.format(picture)
    assert set(data) == {"text/plain", "image/png"}
    assert metadata["image/png"]["width"] == round(picture.bbox.width)


def test_pyplot_and_the_settings_are_left_alone():
    settings, open_figures = dict.copy(matplotlib.rcParams), Gcf.get_num_fig_managers()
    for picture in (gradients(), new_figure()[0]):
        png_bytes(picture)
    assert dict.copy(matplotlib.rcParams) == settings
    assert Gcf.get_num_fig_managers() == open_figures


def test_the_user_s_settings_do_not_change_a_picture():
    plain = png_bytes(gradients())
    dark = {"text.color": "w", "figure.facecolor": "k", "savefig.facecolor": "k", "font.size": 30}
    with matplotlib.rc_context(dark | {"savefig.transparent": True, "text.usetex": True}):
        assert png_bytes(gradients()) == plain
    assert matplotlib.image.imread(io.BytesIO(plain))[..., 3].min() == 1


def test_names_stay_text(read):
    name = r"$\frac{$"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        table = read(gradients(name, title=name, labels=(name, "重\n_x")))
        graph = read(draw_graph({name: torch.ones(1, requires_grad=True).exp()}, title=name))
    assert {name, r"\u91cd _x"} <= set(table.texts)
    assert graph.texts.count(name) == 3


def test_a_long_title_wraps(read):
    assert " ".join(read(gradients(title="word " * 60)).texts).count("word") == 60


def test_lines_on_a_new_figure_differ_in_more_than_colour(tmp_path):
    figure, (left, right) = new_figure(width=6, height=2, ncols=2)
    lines = [left.plot([0, slope])[0] for slope in range(4)]
    assert len({line.get_linestyle() for line in lines}) == 4
    assert figure.axes == [left, right]
    figure.savefig(tmp_path / "plot.png")
    assert matplotlib.image.imread(tmp_path / "plot.png").shape[:2] == (200, 600)


def test_a_size_in_pixels_is_refused():
    with pytest.raises(ValueError, match="inches"):
        new_figure(width=800, height=300)
