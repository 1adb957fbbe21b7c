"""Draws graphs, timelines and gradient comparisons."""

from gradclinic.pictures.gradients import draw_gradients
from gradclinic.pictures.graph import draw_graph
from gradclinic.pictures.style import PALETTE, Picture, new_figure, png_bytes

__all__ = ["PALETTE", "Picture", "draw_gradients", "draw_graph", "new_figure", "png_bytes"]
