"""Keeping passwords and tokens out of the commands that simspt stores and shows.

A secret is known by the name that it is given under, or by a shape that only secrets have. Other
values stay, because `verify` needs them to run the program again.
"""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress

MASK = "***"

# These match a name whose words are joined by spaces. With one of _ABOUT last, as in
# `token file`, the name is about a secret and does not hold one.
_SECRET = re.compile(
    r".*(?:passw(?:or)?d|passphrase|passcode|secret|credential|token\b|api ?key|webhook).*"
    r"|(?:.* )?(?:pw|pwd|pass|(?:ssh|db|user|admin|my)pass|(?:access|private|licen[cs]e|auth)?key"
    r"|pat|jwt|creds?|auth|authori[sz]ation|bearer|cookies?|signature|dsn)(?: id)?"
)
_ABOUT = re.compile(
    r".*\b(?:file|path|dir|size|count|len|length|bits|type|name|mode|method|limit|(?:[eb]os|pad) .*"
    r"|(?:one|two|single|multi|first|second|low|high) pass"
    r"|(?:sort|cache|primary|hash|group|partition|public|input|label) key)"
)
_WORD_OF_NAME = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Launchers' options that take a name and then its value as two words.
_TWO_WORD_OPTIONS = re.compile(r"--?(?:g?env|g?mca|prtemca|pmixmca|setenv|var|v)|setenv")
_SCRIPT_OPTIONS = re.compile(r"-[a-z]*c")

_SETTING = re.compile(r"""(?<![\w.-])([\w.-]+)(?:=|["']\s*[:=]\s*|:\s+)""")
_END_OF_SETTING = re.compile(r"""[,;&]\s*["']?[A-Za-z_][\w.-]*(?:=[^=]|["']:)|\Z""")
_SHELL_WORD = re.compile(r"""(?:[^\s;|&'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.DOTALL)
# The shell fills in the value, so the line does not hold it.
_EXPANDED = re.compile(r"""(?:[\w-]+=)?"?(?:\$[A-Za-z_]\w*|\$\{\w+\}|\$\(.*|`.*)"?""")
_SHAPES = re.compile(
    r"(?<=://)(?:([^\s/:@]*:)(?!\d+/)\S+|[\w-]{20,})(?=@)"  # In a URL.
    r"|(\bBearer |[?&]sig=)[^\s&]+"
    r"|(?<![^\s=])([\w.-]+:)(?!/)\S+(?=@(?!sha256)[\w.-]+)"
    r"|\b(?:gh[pousr]_|github_pat_|glpat-|hf_(?=[^\W_]{30})|sk-|xox[abprs]-)[\w-]{20,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]+\.eyJ[\w-]+\.[\w-]*"
)


def masked(command: Iterable[object]) -> list[str]:
    """The words of `command`, with `***` in place of each secret."""
    words = ["", "", *map(str, command)]
    return list(map(_masked_word, words, words[1:], words[2:]))


def masked_line(line: str) -> str:
    """The same for a line of shell, whose spacing and quoting otherwise stay."""
    seen = ["", ""]

    def replacement(found: re.Match[str]) -> str:
        word = found[0]
        with suppress(ValueError):
            word = "".join(shlex.split(word))
        hidden = _masked_word(seen[-2], seen[-1], word) if word != line else _masked_settings(word)
        seen.append(word)
        if hidden == word or _EXPANDED.fullmatch(found[0]):
            return found[0]
        return shlex.quote(hidden) if " " in hidden else hidden

    return _SHAPES.sub(_masked_shape, _SHELL_WORD.sub(replacement, line))


def _masked_word(earlier: str, previous: str, word: str) -> str:
    if _names_next_secret(earlier, previous) and not word.startswith(("--", "./", "../")):
        return MASK
    if previous in ("-u", "--user") and ":" in word:
        return f"{word.partition(':')[0]}:{MASK}"
    if not _SCRIPT_OPTIONS.fullmatch(previous) or " " not in word:
        word = _masked_settings(word)
    return masked_line(word)


def _names_next_secret(earlier: str, previous: str) -> bool:
    if previous == "-p":
        return earlier.endswith("sshpass")
    if re.fullmatch(r"--?(?!-|no-)[\w.-]+", previous):
        return _is_secret(previous)
    takes_two = _TWO_WORD_OPTIONS.fullmatch(earlier) and re.fullmatch(r"[\w.-]+", previous)
    return bool(takes_two) and _is_secret(previous)


def _masked_settings(word: str) -> str:
    """A value runs to the end of the word, or in a list such as `ALL,A=1,B=2` to the next name."""
    kept, position = "", 0
    while setting := _SETTING.search(word, position):
        kept, position = kept + word[position : setting.end()], setting.end()
        if _is_secret(setting[1]) and position < len(word):
            end = _END_OF_SETTING.search(word, position) if setting.start() else None
            kept, position = kept + MASK, end.start() if end else len(word)
    return kept + word[position:]


def _is_secret(name: str) -> bool:
    words = " ".join(_WORD_OF_NAME.findall(name[-200:])).lower()
    return name != "PWD" and bool(_SECRET.fullmatch(words)) and not _ABOUT.fullmatch(words)


def _masked_shape(found: re.Match[str]) -> str:
    return (found[1] or found[2] or found[3] or "") + MASK
