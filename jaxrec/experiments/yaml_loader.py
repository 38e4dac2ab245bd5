"""Loading of hand-written YAML, with limits on size and depth and with errors that name the line."""

import re
from pathlib import Path
from typing import Any

import yaml

from jaxrec.errors import InputError

MAX_BYTES = 1 << 16
MAX_DEPTH = 10
_DEPTH_ERROR = f"is nested over {MAX_DEPTH} levels deep, including aliases."


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level >= MAX_DEPTH:  # Stops early: PyYAML's time per token grows with the open brackets.
            raise RecursionError
        super().fetch_flow_collection_start(token_class)


def read_config_text(path: str | Path) -> str:
    """Returns the text of a UTF-8 file of at most `MAX_BYTES`."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise InputError(f"Cannot read the config {path}: {reason}.") from error
    if len(text.encode()) > MAX_BYTES:
        raise InputError(f"The config {path} is over {MAX_BYTES:,} bytes.")
    return text


def parse_yaml(text: str, path: str | Path) -> Any:
    """Applies `yaml.safe_load`, within `MAX_DEPTH` and `MAX_BYTES` after alias expansion."""
    try:
        # PyYAML does not accept a tab or a no-break space as a separator.
        loader = _Loader(re.sub(r"(?<=\S)[ \t\xa0]+", lambda match: " " * len(match[0]), text))
        if (root := loader.get_single_node()) is None:
            return None
        _prepare_nodes(root, path)
        document = loader.construct_document(root)
    except RecursionError:
        raise InputError(f"The config {path} {_DEPTH_ERROR}") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        _check_line_syntax(text, path)
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"The config {path} cannot be read as YAML: {reason}") from error
    if isinstance(document, str):
        _check_line_syntax(text, path)
    return document


def _prepare_nodes(root: yaml.Node, path: str | Path) -> None:
    """Checks the limits and keys of the alias-expanded document, and retags non-decimal numbers as text."""
    size, stack = 0, [(root, 1)]
    while stack:
        node, depth = stack.pop()
        size += max(len(node.value), 1) if isinstance(node, yaml.ScalarNode) else 1
        if size > MAX_BYTES:
            raise InputError(f"The config {path} is over {MAX_BYTES:,} bytes with its aliases expanded.")
        if isinstance(node, yaml.ScalarNode):
            # YAML 1.1 reads 032 as 26 and 1:30 as 90. As text, they are parsed in base ten or rejected.
            if node.tag.endswith((":int", ":float")) and re.match(r"[-+]?0\d|.*:", node.value):
                node.tag = "tag:yaml.org,2002:str"
        elif depth > MAX_DEPTH:
            raise InputError(f"The config {path} {_DEPTH_ERROR}")
        elif isinstance(node, yaml.MappingNode):
            _check_unique_keys(node, path)
            stack += [(child, depth + 1) for pair in node.value for child in pair]
        else:
            stack += [(child, depth + 1) for child in node.value]


def _check_unique_keys(node: yaml.MappingNode, path: str | Path) -> None:
    first_keys: dict[str, yaml.Node] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and (first := first_keys.setdefault(key.value, key)) is not key:
            lines = f"{first.start_mark.line + 1} and {key.start_mark.line + 1}"
            raise InputError(f"In {path}, {key.value!r} is given twice, on lines {lines}. Keep one.")


def _check_line_syntax(text: str, path: str | Path) -> None:
    """Raises an `InputError` for the first line with tab indentation, `name = value` or `name:value`."""
    for line_number, line in enumerate(text.splitlines(), 1):
        location = f"The config {path}, line {line_number}"
        if re.match(r" *[\t\xa0]\s*\S", line):
            raise InputError(f"{location}: indent with spaces, not tabs.")
        if match := re.match(r"\s*([\w.-]+)(?:\s*=\s*|:)(\S.{0,40})", line):
            raise InputError(f"{location}: write `name: value`, as in `{match[1][:40]}: {match[2]}`.")
