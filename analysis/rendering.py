"""Reports and comparisons as text, Markdown, CSV or JSON."""

from .comparison import Comparison
from .comparison_tables import comparison_parts, comparison_sheet
from .report_tables import report_parts, report_sheet
from .reporting import Report
from .tables import Table, escape_markdown, format_json, format_table, printable


def render(result: Report | Comparison, format: str = "table") -> str:
    """Plain text without a final newline. Only Markdown and JSON, which travel alone, include the warnings."""
    if format == "json":
        return format_json(result.to_dict())
    if format == "csv":
        return format_table(report_sheet(result) if isinstance(result, Report) else comparison_sheet(result), format)
    escape = escape_markdown if format == "markdown" else printable
    bullet = "- " if format == "markdown" else ""
    parts = []
    for part in report_parts(result) if isinstance(result, Report) else comparison_parts(result):
        if isinstance(part, Table):
            parts.append(format_table(part, format))
        else:
            parts.append("\n".join(bullet + escape(line) for line in part))
    if format == "markdown" and result.warnings:
        parts.append("\n".join(["**Warnings**\n", *(bullet + escape(warning) for warning in result.warnings)]))
    return "\n\n".join(parts)
