"""Self-contained HTML pages about a run, an audit or a classifier."""

from rdfml_ext.report.pages import audit_page, run_page
from rdfml_ext.report.rendering import write_page
from rdfml_ext.report.review_page import review_page

__all__ = ["audit_page", "review_page", "run_page", "write_page"]
