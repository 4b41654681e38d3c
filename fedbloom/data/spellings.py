"""The ways in which people write a gap, a yes and a no, and one and the same category."""

import re
import unicodedata

GAPS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"})
# Among categories these can mean something.
NO_NUMBER = GAPS | {
    *("-", "--", "\u2013", "\u2014", ".", "..", "none", "nil", "missing", "unknown", "n.a.", "nat"),
    *(sign + word for sign in ("", "+", "-") for word in ("inf", "infinity", "∞")),
    *("#div/0!", "#value!", "#null!", "#num!", "#ref!", "#name?", "0000-00-00"),
}
_YES = ("1", "yes", "y", "true", "t", "ja", "wahr", "oui", "vrai", "sí", "si", "sim", "да", "是")
_NO = ("0", "no", "n", "false", "f", "nein", "falsch", "non", "faux", "não", "нет", "否")
FLAGS = dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)


def category(text: str) -> str:
    """One spelling for several, and empty text for a gap. Two letters keep their case: Aa, AA."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if (folded := text.casefold()) in GAPS:
        return ""
    folded = folded.rstrip(".") or folded
    if whole := re.fullmatch(r"0*(\d+?)([.,]0+)?", text):  # a workbook drops such zeros
        return whole[1]
    return text if len(text) == 2 and folded not in FLAGS else folded
