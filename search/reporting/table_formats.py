"""CSV, Markdown and LaTeX renderers of a `Table`, which escape users' text."""

import re
from pathlib import Path

from ...pipelines.utils.filesystem import atomic_write
from ...pipelines.utils.formatting import format_csv
from .table import Table

LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*`"}  # these would attach to the preceding token
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)
LATEX_TABLE = r"""% Needs \usepackage{booktabs,graphicx}
\begin{table}[htbp]
\centering
\caption{<caption>}
\label{tab:<name>}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
\begin{tabular}{<columns>}
\toprule
<headings>
\midrule
<rows>
\bottomrule
\end{tabular}}
\par\smallskip
\parbox{\linewidth}{\footnotesize <notes>}
\end{table}
"""
LATEX_DOCUMENT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
% pdfLaTeX would fail on an unsupported character. XeLaTeX with a suitable font can typeset it.
\expandafter\def\csname UTFviii@undefined@err\endcsname#1{?}
\begin{document}
<inputs>
\end{document}
"""
MAX_HEADING_WIDTH = 8  # characters; a longer LaTeX heading is split over two lines


def write_tables(tables: list[Table], directory: Path) -> None:
    """Write each of `tables` to `directory` in every format, and `tables.tex`, which inputs all."""
    inputs = "\n".join(rf"\input{{{table.name}}}" for table in tables)
    files = {"tables.tex": _fill_template(LATEX_DOCUMENT, inputs=inputs)}
    for table in tables:
        files[f"{table.name}.csv"] = format_csv(table.values[0], [v.values() for v in table.values])
        files[f"{table.name}.md"] = format_markdown(table)
        files[f"{table.name}.tex"] = format_latex(table)
    for name, text in files.items():
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def format_markdown(table: Table) -> str:
    """Return `table` as a GitHub-flavored Markdown table, with its caption and notes."""
    header, *rows = (
        f"| {' | '.join(map(_escape_markdown, row))} |" for row in (table.headings, *table.rows)
    )
    delimiter = "|" + "".join("---|" if is_text else "--:|" for is_text in table.is_text_column)
    notes = [f"- {_escape_markdown(note)}" for note in table.notes]
    caption = f"**{_escape_markdown(table.caption)}**"
    return "\n".join([caption, "", header, delimiter, *rows, "", *notes, ""])


def format_latex(table: Table) -> str:
    """Return `table` as a LaTeX `table` environment that needs `booktabs` and `graphicx`."""
    alignments = "".join("l" if is_text else "r" for is_text in table.is_text_column)

    def format_heading(heading: str, alignment: str) -> str:
        parts = heading.rsplit(" ", 1) if len(heading) > MAX_HEADING_WIDTH else [heading]
        lines = r"\\".join(map(_escape_latex, parts))
        return rf"\shortstack[{alignment}]{{\strut {lines}\strut}}"

    def format_cell(text: str, is_text: bool) -> str:
        return _escape_latex(text) if is_text else re.sub(r"^-(?=\d)", "$-$", _escape_latex(text))

    rows = [" & ".join(map(format_cell, row, table.is_text_column)) + r" \\" for row in table.rows]
    return _fill_template(
        LATEX_TABLE,
        caption=_escape_latex(table.caption),
        name=table.name,
        columns=alignments,
        headings=" & ".join(map(format_heading, table.headings, alignments)) + r" \\",
        rows="\n".join(rows),
        notes="\n".join(map(_escape_latex, table.notes)),
    )


def _fill_template(template: str, **fields: str) -> str:
    return re.sub(r"<(\w+)>", lambda match: fields[match[1]], template)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _replace_unprintable(text))


def _escape_latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", _replace_unprintable(text).translate(LATEX_ESCAPES))


def _replace_unprintable(text: str) -> str:
    """Replace line breaks and control codes, which an error message may contain, with spaces."""
    return "".join(char if char.isprintable() else " " for char in text)
