"""A table as LaTeX that needs no package, and in which users' names stay text."""

import unicodedata

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return rf"$\{name.title() if letter.isupper() else name.lower()}$"


_ESCAPES = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        # At the start of a row, these would be taken for arguments of the line break before them.
        **{mark: f"{{{mark}}}" for mark in "[]*"},
        **{mark: f"${mark}$" for mark in "<>|"},
        **{letter: _greek_command(letter) for letter in _GREEK},
        **{mark: f"$_{digit}$" for digit, mark in enumerate("₀₁₂₃₄₅₆₇₈₉")},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "±": r"$\pm$",
        "→": r"$\rightarrow$",
        "–": "--",
    }
)


def latex_table(caption: str, rows: list[list[str]]) -> str:
    """The first row holds the headings."""
    heading, *body = (" & ".join(map(_escaped, row)) + r" \\" for row in rows)
    lines = [
        "% Written by ltc-scale sweep, which replaces it. Edit a copy.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escaped(caption)}}}",
        rf"\begin{{tabular}}{{l{'c' * (len(rows[0]) - 1)}}}",
        *(r"\hline", heading, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return " ".join(text.split()).translate(_ESCAPES)
