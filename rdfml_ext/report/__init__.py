"""Self-contained HTML pages about a run or an audit."""

from rdfml_ext.report.pages import audit_page, run_page

__all__ = ["audit_page", "run_page"]
