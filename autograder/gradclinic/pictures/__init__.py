"""Draws graphs, timelines and gradient comparisons."""

from gradclinic.pictures.gradients import draw_gradients
from gradclinic.pictures.graph import draw_graph
from gradclinic.pictures.graph_size import draw_graph_size
from gradclinic.pictures.style import PALETTE, Picture, new_figure, png_bytes
from gradclinic.pictures.timeline import draw_timeline

__all__ = [
    "PALETTE",
    "Picture",
    "draw_gradients",
    "draw_graph",
    "draw_graph_size",
    "draw_timeline",
    "new_figure",
    "png_bytes",
]
