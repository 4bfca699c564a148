"""Formatting of a report as aligned text or HTML. Feature names and class labels are escaped in both."""

import html
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.reports.table import Table

_MAX_ROW_COUNT = 60
_MAX_COLUMN_COUNT = 32
_LINE_WIDTH = 100
_ELLIPSIS = "..."


def format_text(heading: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return `heading`, `tables` and `notes` as text with aligned columns."""
    blocks = [_wrap_text(heading), *map(_format_text_table, tables)]
    if notes:
        blocks.append("\n".join(["Notes", *(_wrap_text(f"- {note}", "  ") for note in notes)]))
    return "\n\n".join(blocks)


def format_html(heading: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return `heading`, `tables` and `notes` as an HTML fragment."""
    blocks = [_format_element("h3", heading), *map(_format_html_table, tables)]
    if notes:
        blocks.append(f"<h4>Notes</h4><ul>{''.join(_format_element('li', note) for note in notes)}</ul>")
    # These CSS classes stop MathJax in a notebook from typesetting the text between two dollar signs.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *blocks, "</div>"])


def _format_text_table(table: Table) -> str:
    columns, caption = _format_cells(table)
    aligned_columns = []
    for index, column in enumerate(columns):
        width = max(map(_compute_display_width, column))
        paddings = [" " * (width - _compute_display_width(cell)) for cell in column]
        header, *cells = (
            cell + padding if index == 0 else padding + cell for cell, padding in zip(column, paddings, strict=True)
        )
        aligned_columns.append([header, "-" * width, *cells])
    lines = ["  ".join(row).rstrip() for row in zip(*aligned_columns, strict=True)]
    return "\n".join(filter(None, [table.title, *lines, _wrap_text(caption)]))


def _format_html_table(table: Table) -> str:
    columns, caption = _format_cells(table)
    header, *rows = zip(*columns, strict=True)
    head = f"<thead>{_format_html_row('th', header)}</thead>"
    body = f"<tbody>{''.join(_format_html_row('td', row) for row in rows)}</tbody>"
    footer = _format_element("p", caption) if caption else ""
    return f"{_format_element('h4', table.title)}<table>{head}{body}</table>{footer}"


def _format_html_row(tag: str, cells: Sequence[str]) -> str:
    elements = (
        _format_element(tag, cell, f' style="text-align: {"right" if j else "left"}"') for j, cell in enumerate(cells)
    )
    return f"<tr>{''.join(elements)}</tr>"


def _format_cells(table: Table) -> tuple[list[list[str]], str]:
    """Return the columns of `table` as strings, header first, and its caption.

    A table with more than `_MAX_ROW_COUNT` rows or `_MAX_COLUMN_COUNT` columns is truncated.
    """
    keys = list(table.columns)
    row_count = len(table.columns[keys[0]])
    row_indices = _select_visible_indices(row_count, _MAX_ROW_COUNT)
    columns = []
    for j in _select_visible_indices(len(keys), _MAX_COLUMN_COUNT):
        if j is None:
            columns.append([_ELLIPSIS] * (1 + len(row_indices)))
            continue
        values = table.columns[keys[j]]
        cells = [_ELLIPSIS if i is None else _format_value(values[i], values, j == 0) for i in row_indices]
        columns.append([_escape_unprintable(keys[j]), *cells])
    if row_count <= _MAX_ROW_COUNT and len(keys) <= _MAX_COLUMN_COUNT:
        return columns, table.caption
    caption = f'{table.caption} All {row_count} rows and {len(keys)} columns are in tables["{table.name}"].'
    return columns, caption.lstrip()


def _select_visible_indices(count: int, max_count: int) -> list[int | None]:
    """Return `range(count)`, or if `count` > `max_count`, its first and last indices with None between them."""
    if count <= max_count:
        return [*range(count)]
    return [*range(max_count // 4), None, *range(count - max_count // 4, count)]


def _format_value(value: Any, column: Array, is_label: bool) -> str:
    if is_label or column.dtype.kind != "f":
        return _escape_unprintable(str(value))
    if np.isnan(value):
        return "-"
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e12 else f"{value + 0.0:.5g}"


def _escape_unprintable(text: str) -> str:
    """Return `text` with line breaks and control characters escaped, so that a label cannot corrupt the layout."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _compute_display_width(text: str) -> int:
    """Return the width of `text` in terminal columns: 2 per wide East Asian character, 0 per combining mark."""
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(_escape_unprintable(text), _LINE_WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _format_element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{html.escape(_escape_unprintable(text))}</{tag}>"
