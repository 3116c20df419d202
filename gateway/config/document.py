"""A YAML file as plain data that remembers where each setting came from."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, cast

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from gateway.config.showing import printable
from gateway.core.advice.lines import BLANK

Place = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\})?")
# Outside comments and quotes, YAML would take these for part of a name or a value.
_INVISIBLE = re.compile(rb"^[^#\"'\n]*(?:\xc2\xa0|\xe2\x80\x8b)", re.MULTILINE)
# A shorter value is hidden only where it stands in quotes, since it may also be a word or a number of the message.
_SHORTEST_SECRET = 4
_JSON_SCALAR = re.compile(r"true|false|-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+)?")
_FENCE = re.compile(rb"^(?:\xef\xbb\xbf)?(?:```|~~~)", re.MULTILINE)
_TAB_INDENT = re.compile(rb"^ *\t[ \t]*[^\s#]", re.MULTILINE)
_QUOTED = re.compile(r"""(?<!\w)(?:'[^']+'|"[^"]+")""")
_WORD = re.compile(r"\w{3,}")
_HINTS = {
    "'\\t'": "; use spaces, not tabs",
    "mapping values are not allowed": "; check the indentation, and write header:Name with no space",
}


def _line_of(found: re.Match[bytes]) -> int:
    return found.string.count(b"\n", 0, found.end()) + 1


class Unquoted(str):
    """Text that JSON would take for a number, true or false. Only an error's `json` does."""


class ConfigError(Exception):
    def __init__(self, mistakes: list[str]) -> None:
        super().__init__("\n".join(mistakes))
        self.mistakes = mistakes


class Document:
    """Scalars stay text, so that YAML's guesses can't turn `off` into false or a token into a number."""

    def __init__(self, file: Path | None, environment: Mapping[str, str]) -> None:
        self.data: dict[str, Any] = {}
        self._file = file
        self._environment = environment
        self._origins: dict[Place, int | str] = {}  # a line, or the name of a variable or flag
        self._mistakes: dict[Place, tuple[int, str]] = {}
        self._blanks: set[Place] = set()  # with nothing after their colon, not even `null`
        self._variables: list[tuple[Place, str, str]] = []  # where each is used, how it is written, and its value
        if file:
            self._read(file)

    def override(self, place: tuple[str, ...], value: str, origin: str) -> None:
        section = self.data
        for name in place[:-1]:
            if name == "upstream" and isinstance(section.get(name), str | list):
                section[name] = {"url": section[name]}
            if section.get(name) is None:
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                return  # a mistake, which validation names
        section[place[-1]] = value
        self._origins = {other: line for other, line in self._origins.items() if other[: len(place)] != place}
        self._origins[place] = origin
        for replaced in (place, place[:-1]) if place[-1] == "url" else (place,):
            self._mistakes.pop(replaced, None)  # such as an unset variable, which no longer matters

    def complain(self, place: Place, message: str, line: int | None = None) -> None:
        """Labels a mistake, unless the setting has one already."""
        if place in self._mistakes or (place[-1:] == ("url",) and place[:-1] in self._mistakes):
            return
        known = (place[:length] for length in range(len(place), 0, -1) if place[:length] in self._origins)
        origin = line or self._origins.get(next(known, ()), 0)
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
        if isinstance(origin, str):
            where, origin = origin, 0
        else:
            where = f"{self._file}:{origin}" if origin else str(self._file or "")
        parts = where, name, self._without_secrets(message, place)
        self._mistakes[place] = origin, printable(": ".join(filter(None, parts)))

    def _without_secrets(self, message: str, place: Place) -> str:
        """A message may quote a variable's value or a part of it, in lower case or as a path. The console shows it."""
        for used_at, variable, value in sorted(self._variables, key=lambda one: -len(one[2])):
            if used_at[: len(place)] == place[: len(used_at)]:
                for spelling in (value, repr(value)[1:-1], str(Path(value))) if len(value) >= _SHORTEST_SECRET else ():
                    message = re.sub(re.escape(spelling), variable, message, flags=re.IGNORECASE)
                for quoted in _QUOTED.findall(message):
                    if any(word in value.lower() for word in _WORD.findall(quoted.replace(variable, "").lower())):
                        message = message.replace(quoted, repr(variable))
        return message

    def blanks(self) -> Iterator[Place]:
        """Settings that are written with no value, have got none from a flag or a variable, and have no mistake."""
        for place in self._blanks - {mistake[:-1] for mistake in self._mistakes}:
            with contextlib.suppress(LookupError, TypeError):
                if reduce(getitem, place, cast(Any, self.data)) is None:
                    yield place

    def keep_mistakes_under(self, section: str) -> None:
        self._mistakes = {place: mistake for place, mistake in self._mistakes.items() if place[:1] == (section,)}

    def raise_mistakes(self) -> None:
        if self._mistakes:
            raise ConfigError([message for _, message in sorted(self._mistakes.values())])

    def _read(self, file: Path) -> None:
        try:
            content = file.read_bytes()
            if hidden := _INVISIBLE.search(content):
                self.complain(
                    (), "holds a no-break or zero-width space, as pasted text may: retype it", _line_of(hidden)
                )
            if fence := _FENCE.search(content):
                self.complain(
                    (), "has a Markdown code fence, as text copied from a page may: remove that line", _line_of(fence)
                )
            root = YAML(typ="safe", pure=True).compose(content)
            data = None if root is None else self._plain(root, ())
        except OSError as error:
            self.complain((), f"can't read the file: {error.strerror}")
        except ReaderError as error:
            self.complain((), f"is not UTF-8 text (position {error.position}: {error.reason}); save it as UTF-8")
        except MarkedYAMLError as error:
            if tab := _TAB_INDENT.search(content):
                self.complain((), "is indented with a tab: YAML takes only spaces", _line_of(tab))
            hint = next((hint for sign, hint in _HINTS.items() if sign in str(error.problem)), "")
            problem = ", ".join(filter(None, (error.context, error.problem)))
            self.complain(
                (), f"is not valid YAML: {problem}{hint}", (error.problem_mark or error.context_mark).line + 1
            )
        except (YAMLError, AssertionError) as error:
            self.complain((), f"is not valid YAML: {error}")
        except RecursionError:
            self.complain((), "nests too deep, or has an anchor that holds itself")
        else:
            if data is None or isinstance(data, dict):
                self.data = data or {}
                return
            self.complain((), "must hold settings, one a line, as in 'upstream: http://127.0.0.1:3000'")
        self.raise_mistakes()

    def _plain(self, node: Node, place: Place) -> Any:
        self._blanks.discard(place)  # a merged mapping may have had it
        if not str(node.tag).startswith("tag:yaml.org,2002:"):
            self.complain(place, "YAML reads a leading '!' as a tag: put the value in quotes")
        if isinstance(node, MappingNode):
            return self._mapping(node, place)
        if isinstance(node, SequenceNode):
            self._origins.update({(*place, index): item.start_mark.line + 1 for index, item in enumerate(node.value)})
            return [self._plain(item, (*place, index)) for index, item in enumerate(node.value)]
        if str(node.tag).endswith(":null"):
            if not node.value:
                self._blanks.add(place)
            return None
        if isinstance(node, ScalarNode) and node.style is None and _JSON_SCALAR.fullmatch(node.value):
            return Unquoted(node.value)
        if blank := BLANK.search(node.value):
            self.complain(place, f"is still a blank: fill in {blank[1]}")
        return _VARIABLE.sub(lambda match: self._variable(match, place), node.value)

    def _mapping(self, node: MappingNode, place: Place) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            name, line = key.value if isinstance(key, ScalarNode) else "?", key.start_mark.line + 1
            sources = value.value if isinstance(value, SequenceNode) else [value]
            if name == "<<" and all(isinstance(source, MappingNode) for source in sources):
                for source in reversed(sources):
                    merged |= self._mapping(source, place)
            elif name in own:
                self.complain((*place, name), f"is set twice, here and on line {self._origins[*place, name]}", line)
            else:
                self._origins[*place, name] = line
                own[name] = self._plain(value, (*place, name))
        return merged | own

    def _variable(self, match: re.Match[str], place: Place) -> str:
        name, default = match.groups()
        if value := self._environment.get(name or ""):
            self._variables.append((place, f"${{{name}}}", value))
        if match[0] == "$${":
            return "${"
        if name is None:
            self.complain(place, "write a variable as ${NAME} or ${NAME:-default}, and a plain '${' as '$${'")
        elif default is not None:
            return self._environment.get(name) or default
        elif name not in self._environment:
            self.complain(place, f"the environment variable {name} is not set")
        return self._environment.get(name or "", "")
