"""A result as one offline HTML page: `selection` and `sheets` make tables, `figures` draws, `page` lays out."""

from .page import render_html

__all__ = ["render_html"]
