"""A report or a comparison as one offline HTML page: `selection` makes tables, `figures` draws, `page` lays out."""

from .page import render_html

__all__ = ["render_html"]
