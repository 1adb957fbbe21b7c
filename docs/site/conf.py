"""Sphinx's settings for the course site. `make site` copies this folder over the pages."""

project = html_title = "Grad Clinic"
extensions = ["myst_nb", "gradclinic.authoring.site.mathml"]
exclude_patterns = ["_extra", ".doctrees"]

nb_execution_mode = "off"  # the lessons arrive executed
nb_merge_streams = True
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
highlight_language = "none"

html_theme = "sphinx_book_theme"
html_theme_options = {
    "use_download_button": False,
    "use_fullscreen_button": False,
    "footer_content_items": [],
    "navbar_persistent": [],  # the side bar already has a search
}
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_extra_path = ["_extra"]
html_copy_source = False
