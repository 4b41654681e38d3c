"""A table for people, as plain text, Markdown, LaTeX and HTML. In each, all cells stay text."""

import html
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedbloom.errors import printable

_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]\d+)?( ± .*| \(.*|%)?|diverged|never|")
_LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after a row's end, they would be its options
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{'"': r"\texttt{\char34}", "±": r"$\pm$", "≤": r"$\le$", "≥": r"$\ge$"},
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
_GREEK += " upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_LATEX |= {  # pdfLaTeX has them only in mathematics
    unicodedata.lookup(
        f"greek {'small' if name.islower() else 'capital'} letter {name.replace('ambda', 'amda')}"
    ): f"$\\{name}$"
    for name in _GREEK.split()
}
_LINE, _PHONE = 85, 46  # characters that fit across a page in small type, and across a phone
_PAGE = 40  # lines


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def for_html(text: str) -> str:
    return html.escape(printable(text))


def for_markdown(text: str) -> str:
    signs = r"[\\`*_|<\[\]$~&]|^[#>]|^[-+](?= )|(?<=^\d)[.)](?= )"
    return re.sub(signs, r"\\\g<0>", printable(text).strip())


def for_latex(text: str) -> str:
    text = "".join(_LATEX.get(c, c) for c in unicodedata.normalize("NFC", printable(text)))
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", re.sub(r"([-'])(?=\1)", r"\1{}", text))


@dataclass(frozen=True)
class Table:
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    @classmethod
    def of(cls, caption: str, rows: Sequence[dict[str, str]]) -> "Table":
        """Without the columns that are empty throughout."""
        names = [
            n for n in dict.fromkeys(n for r in rows for n in r) if any(r.get(n) for r in rows)
        ]
        return cls(caption, names, [[row.get(name, "") for name in names] for row in rows])

    def text(self, escape: Callable[[str], str] = printable) -> str:
        cells = [[*map(escape, line)] for line in (self.columns, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in cells)
        return f"{lines}\n{escape(self.caption)}\n"

    def html(self) -> str:
        """On a phone, each row of a wide one is a card, whose cells take their column's name."""
        kinds = [' class="number"' * numeric for numeric in self._numeric()]
        names = [*map(for_html, self.columns)]
        wide = " wide" * (sum(self._widths(words=True)) > _PHONE)
        labels = [f' data-name="{name}"' * bool(wide) for name in names]
        head = "".join(f"<th{kind}>{name}</th>" for kind, name in zip(kinds, names, strict=True))
        lines = (zip(kinds, labels, map(for_html, row), strict=True) for row in self.rows)
        rows = ("".join(f"<td{kind}{label}>{cell}</td>" for kind, label, cell in x) for x in lines)
        body = "".join(f"<tr>{row}</tr>\n" for row in rows)
        return (
            f'<p class="caption">{for_html(self.caption)}</p>\n<div class="table{wide}"><table>\n'
            f"<thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>\n"
        )

    def latex(self) -> str:
        """It needs only booktabs. Long cells wrap, and a long table goes on in another."""
        widths, limits = self._widths(words=False), self._limits()
        forms = [
            "r" if number else "l" if limit >= width else f"p{{{limit / _LINE:.2f}\\linewidth}}"
            for width, limit, number in zip(widths, limits, self._numeric(), strict=True)
        ]
        end = " \\\\\n" if forms[-1] in "lr" else " \\tabularnewline\n"  # \\raggedright takes \\\\

        def line(cells: Sequence[str]) -> str:
            pairs = zip(map(for_latex, cells), forms, strict=True)
            return " & ".join("\\raggedright " * (f[0] == "p") + cell for cell, f in pairs) + end

        size = "scriptsize" if sum(limits) > _LINE else "footnotesize"
        pages, lines = list[str](), _PAGE
        for row in self.rows:
            height = max(len(cell) // limit + 1 for cell, limit in zip(row, limits, strict=True))
            if (lines := lines + height) > _PAGE:
                pages, lines = [*pages, ""], height
            pages[-1] += line(row)
        return "".join(
            f"\\begin{{table}}\n\\centering\\{size}\\setlength{{\\tabcolsep}}{{4pt}}\n"
            f"\\caption{{{'Continued.' if i else for_latex(self.caption)}}}\n\\smallskip\n"
            f"\\begin{{tabular}}{{@{{}}{''.join(forms)}@{{}}}}\n\\toprule\n{line(self.columns)}"
            f"\\midrule\n{body}\\bottomrule\n\\end{{tabular}}\n\\end{{table}}\n"
            for i, body in enumerate(pages)
        )

    def _limits(self) -> list[int]:
        """Widths that fit a page: the widest columns of words give way."""
        limits = self._widths(words=False)
        words = [i for i, number in enumerate(self._numeric()) if not number]
        while sum(limits) > _LINE - 2 and limits[i := max(words, key=limits.__getitem__)] > 14:
            limits[i] -= 1
        return limits

    def _widths(self, words: bool) -> list[int]:
        """In characters, with gaps. A heading may break between `words`."""
        heads = [max(name.split() or [""], key=len) if words else name for name in self.columns]
        return [max(map(len, cells)) + 2 for cells in zip(heads, *self.rows, strict=True)]

    def _numeric(self) -> list[bool]:
        """The first column has names, whatever they look like."""
        count = len(self.columns)
        return [i > 0 and all(_NUMBER.fullmatch(row[i]) for row in self.rows) for i in range(count)]
