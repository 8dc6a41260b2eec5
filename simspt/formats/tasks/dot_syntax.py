"""The nodes and edges of a DOT file: pydot's statements, read by Graphviz's rules."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path
from typing import Any

from pydot.dot_parser import GraphParser
from pyparsing import ParseBaseException, ParserElement

from simspt.formats.streams import whole_text
from simspt.support.errors import InputError
from simspt.support.progress import stage
from simspt.support.reading import line_error, quoted, too_deep

MAX_BYTES = 2**24
MAX_WORDS = 100_000  # pydot takes about two minutes for these.
MAX_DEPTH = 12  # It recurses some forty calls a level.
MAX_EDGES = 1_000_000

_TOKEN = re.compile(
    r"""(?P<comment> //[^\n]*+ | \#[^\n]*+ | /\*.*?(?:\*/|\Z) )
    | (?P<string> "(?:[^"\\]++|\\.)*+" )
    | <(?P<html> (?:[^<>]++|<[^<>]*+>)*+ )>
    | (?P<word> (?:[\w.]|[^\x00-\x7f\s]|(?<=\d[eE])[-+](?=\d)|(?<![\w.])-(?=[\d.]))++ )
    | -> | -- | [][{}=;,:+] | (?P<stray> \S )""",
    re.DOTALL | re.VERBOSE,
)
_VALUES = ("string", "html", "word")
_TOKENS_A_WORD = 5
_KEYWORDS = {"strict", "digraph", "graph", "subgraph", "node", "edge"}
_AND = "\0"  # Joins the nodes of `a, b -> c` into one name, as pydot knows no such lists.
_PORT = "\1"  # Likewise joins a node and its port, which says only where to draw.

Attributes = dict[str, str]


@dataclass
class DotNode:
    line: int
    inherited: Attributes  # The defaults where it first appears.
    own: Attributes = field(default_factory=dict)
    cluster: str | None = None


@dataclass(frozen=True)
class DotEdge:
    tail: str
    head: str
    inherited: Attributes
    own: Attributes = field(default_factory=dict)


def parse_dot(path: Path) -> "DotGraph":
    text = re.sub(r"\r\n?", "\n", whole_text(path, "a DOT file", MAX_BYTES))
    first_line: dict[str, int] = {}
    plain = " ".join(_plain_tokens(path, text, first_line))
    ParserElement.enable_packrat()  # Without it, each level of subgraphs doubles the time.
    try:
        with stage(f"Parsing {path.name}"):
            graphs = GraphParser.parser.parse_string(plain, parse_all=True)
    except ParseBaseException as error:
        line = text.split("\n")[error.lineno - 1]
        problem = f"The statement at {quoted(line)} is not DOT. Check its quotes and brackets."
        if not plain[error.loc :].strip():
            problem = "The file ends before the graph's closing brace."
        raise line_error(path, error.lineno, problem) from None
    except RecursionError:
        raise too_deep(path, MAX_DEPTH) from None
    if len(graphs) > 1:
        raise InputError(f"{path} holds {len(graphs)} graphs. Give each a file of its own.")
    return DotGraph(path, graphs[0].obj_dict, first_line)


def check_edge_count(path: Path, count: int) -> None:
    if count > MAX_EDGES:
        raise InputError(f"{path} is over the limit of {MAX_EDGES:,} edges for DOT.")


def _tokens(path: Path, text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Each token but the comments, with its line, as long as the text keeps within the limits."""
    line, position, words, depth = 1, 0, 0, 0
    for count, match in enumerate(_TOKEN.finditer(text)):
        line, position = line + text.count("\n", position, match.start()), match.start()
        token, kind = match[0], match.lastgroup
        if token == "--" or (token.lower() == "graph" and not depth):
            problem = "The graph is undirected, so it does not say which task needs which."
            raise line_error(path, line, f"{problem} Write digraph, and a -> b if b needs a.")
        if kind == "stray":
            fault = "is never closed." if token in '"<' else "can stand only inside double quotes."
            raise line_error(path, line, f"The {quoted(token)} {fault}")
        depth += (token == "{") - (token == "}")
        if depth > MAX_DEPTH:
            raise too_deep(path, MAX_DEPTH)
        words += kind in _VALUES or token == "{"
        if words > MAX_WORDS or count > _TOKENS_A_WORD * MAX_WORDS:
            problem = f"is over the limit of {MAX_WORDS:,} names and values for DOT."
            raise InputError(f"{path} {problem} Give the tasks as CSV, which has no such limit.")
        if kind != "comment":
            yield line, match


def _plain_tokens(path: Path, text: str, first_line: dict[str, int]) -> Iterator[str]:
    """The text, line for line, in the part of DOT that pydot reads rightly.

    Unquoted, `5s` would be read as 5 and `subgraph_a` as a subgraph. Notes each name's first line.
    """
    written, in_list, key, previous = 1, False, None, ""
    for line, match in _tokens(path, text):
        token, is_value = match[0], match.lastgroup in _VALUES
        if key and token != "=":  # pydot would take `time=2h 15min` for two hours.
            problem = "has no value. Put double quotes around a value with a space or a comma."
            raise line_error(path, line, f"The attribute {quoted(key)} {problem}")
        key = token if in_list and is_value and previous not in ("=", "+") else None
        in_list = token == "[" or (in_list and token != "]")
        if in_list:
            plain = _as_string(match) if is_value else token.replace(";", ",")
        elif is_value and (token.lower() not in _KEYWORDS or previous == "="):
            plain = _as_string(match)
            first_line.setdefault(_text(plain), line)
        else:
            plain = {",": f'+"{_AND}"+', ":": f'+"{_PORT}"+'}.get(token, token.lower())
        yield "\n" * (line - written) + plain
        written, previous = line + plain.count("\n"), token


def _as_string(token: re.Match[str]) -> str:
    if token.lastgroup == "html":
        from bs4 import BeautifulSoup

        marked = re.sub(r"(?i)<(?=br|/td)", "|<", token["html"])
        text = " ".join(BeautifulSoup(f"<p>{marked}</p>", "html.parser").get_text().split())
        return '"' + re.sub(r'["\\]', "'", text) + '"'
    return f'"{token[0]}"' if token.lastgroup == "word" else token[0]


def _text(string: str | None) -> str:
    return (string or "")[1:-1].replace("\\\n", "").replace('\\"', '"')


def _attributes(statement: Mapping[str, Any]) -> Attributes:
    return {_text(key): _text(value) for key, value in statement["attributes"].items()}


def _graph_attributes(graph: Mapping[str, Any]) -> Attributes:
    statements = [*graph["nodes"].get("graph", ()), graph]
    return {key: value for each in statements for key, value in _attributes(each).items()}


@dataclass
class _Scope:
    """A graph or subgraph, as far as it has been read."""

    node: Attributes = field(default_factory=dict)
    edge: Attributes = field(default_factory=dict)
    cluster: str | None = None
    members: dict[str, None] = field(default_factory=dict)
    subgraphs: dict[object, "_Scope"] = field(default_factory=dict)


class DotGraph:
    """Takes pydot's statements in the file's order, since a default holds only from there on."""

    def __init__(self, path: Path, top: Mapping[str, Any], first_line: dict[str, int]) -> None:
        self.path, self.first_line, self.is_strict = path, first_line, top["strict"]
        self.attributes = _graph_attributes(top)
        self.nodes: dict[str, DotNode] = {}
        self.edges: dict[object, DotEdge] = {}  # By their ends, if the graph is strict.
        self.clusters: dict[str, dict[str, None]] = {}  # The nodes in each, by its id.
        self.stated_edges = 0
        self._enter(top, _Scope())

    def _enter(self, graph: Mapping[str, Any], scope: _Scope) -> None:
        groups = (*graph["nodes"].values(), *graph["edges"].values(), *graph["subgraphs"].values())
        statements = sorted(chain.from_iterable(groups), key=lambda each: each["sequence"])
        head = None
        heads: list[str] = []
        for statement in statements:
            if statement["type"] == "edge":
                # pydot repeats the middle of `a -> {b -> c} -> d`, which must be read once.
                is_chain = statement["points"][0] is head
                tails = heads if is_chain else self._nodes_of(statement["points"][0], scope)
                heads = self._nodes_of(head := statement["points"][1], scope)
                self._connect(tails, heads, scope, _attributes(statement))
            elif statement["type"] == "subgraph":
                self._nodes_of(statement, scope)
            elif statement["name"] == "node":
                scope.node = scope.node | _attributes(statement)
            elif statement["name"] == "edge":
                scope.edge = scope.edge | _attributes(statement)
            elif statement["name"] != "graph":
                for name in self._nodes_of(statement["name"], scope):
                    self.nodes[name].own |= _attributes(statement)

    def _nodes_of(self, part: str | Mapping[str, Any], scope: _Scope) -> list[str]:
        """The nodes that a list of names or a subgraph stands for, made if they are new."""
        if isinstance(part, str):
            names = [name.partition(_PORT)[0] for name in _text(part).split(_AND)]
            for name in names:
                new = DotNode(self.first_line.get(name, 1), scope.node)
                node = self.nodes.setdefault(name, new)
                node.cluster = node.cluster or scope.cluster
        else:
            inner = _Scope(scope.node, scope.edge, _cluster_name(part) or scope.cluster)
            if part["name"]:  # The same name opens the same subgraph again.
                inner = scope.subgraphs.setdefault(part["name"], inner)
            self._enter(part, inner)
            names = list(inner.members)
            if part["name"]:
                self.clusters.setdefault(_text(part["name"]), {}).update(inner.members)
        scope.members |= dict.fromkeys(names)
        return names

    def _connect(self, tails: list[str], heads: list[str], scope: _Scope, own: Attributes) -> None:
        self.stated_edges += len(tails) * len(heads)
        check_edge_count(self.path, self.stated_edges)
        for ends in product(tails, heads):
            key = ends if self.is_strict else len(self.edges)
            self.edges.setdefault(key, DotEdge(*ends, scope.edge)).own.update(own)


def _cluster_name(subgraph: Mapping[str, Any]) -> str | None:
    if not (name := _text(subgraph["name"])).lower().startswith("cluster"):
        return None
    label = " ".join(re.sub(r"\\[nlr]", " ", _graph_attributes(subgraph).get("label", "")).split())
    return label or re.sub(r"(?i)^cluster_(?=\D)", "", name)
