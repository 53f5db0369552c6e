"""Sphinx's settings for `make docs`. Pages keep their places, so links work in a clone too."""

project = "rdfml_ext"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/site/*.rst", "examples/ports/README.md"]
exclude_patterns = [".*", "build", "runs"]
smartquotes = False
html_theme = "furo"
html_title = project
html_copy_source = False
myst_heading_anchors = 3

default_role = "code"  # Docstrings quote code as Markdown does.
napoleon_use_ivar = True
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"

PARTS = {
    "The kernels": "kernels ops attacks fuse",
    "The methods": "building-on-teapot methods defence pools-and-data runs extending papers",
    "The application": "photos",
    "The project": "results site/api formats ../CHANGELOG architecture ../CONTRIBUTING",
}


def _add_contents(app, page, source):
    """Give the README the site's sidebar, whose markup would show in a clone."""
    if page == "examples/ports/README":
        source[0] = "---\norphan: true\n---\n" + source[0]
    for caption, names in PARTS.items() if page == root_doc else ():
        pages = "\n".join(f"docs/{name}" for name in names.split())
        source[0] += f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", _add_contents)
