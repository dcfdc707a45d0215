"""The optional configuration file. Anything in it that cgdev does not know is an error."""

from __future__ import annotations

import os
import re

from cgdev.errors import ConfigError, cause
from cgdev.files import why_untrusted
from cgdev.records import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    # Returns the value to keep, or raises ValueError with the rest of a sentence about the key.
    Check = Callable[[Any], Any]

DEFAULT_PATH = "/etc/cgdev/cgdev.toml"
MAX_BYTES = 1 << 20
ALLOW_RULE = r"([cb])\s+(\d{1,4}|\*):(\d{1,7}|\*)(?:\s+([rwm]{1,3}))?"


class SiteFamily(Record):
    """Devices that the site describes itself, in a [family.NAME] table."""

    name: str
    pci: tuple[tuple[int, int], ...]
    nodes: tuple[str, ...]
    shared: tuple[str, ...] = ()
    kind: str = "other"
    vendor: str | None = None
    model: str | None = None
    variable: str | None = None
    mounts: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()


class SiteAdapter(Record):
    """A vendor's executable and what it may ask for, in an [adapter.NAME] table."""

    name: str
    path: str
    profile: str
    kind: str = "npu"
    node: str | None = None
    shared: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()


class Config(Record):
    """One field for each key in KEYS, with an underscore for the dot."""

    policy: str = "accelerators"
    mode: str = "enforce"
    allow: tuple[str, ...] = ()
    service_users: tuple[str, ...] = ()
    nvidia_visible_devices: str = "index"
    amd_variables: tuple[str, ...] | None = None
    ascend_dcmi_library: str | None = None
    ascend_fault_table: str | None = None
    rdma_exclusive: bool = False
    rdma_enable: bool = False
    rdma_env: dict[str, str] = {}
    family: tuple[SiteFamily, ...] = ()
    adapter: tuple[SiteAdapter, ...] = ()
    expect_gpus: int | None = None
    expect_npus: int | None = None
    expect_nics: int | None = None
    expect_huge_pages: int | None = None
    reset_auto: bool = False
    reset_drain: str | None = None
    reset_node_name: str | None = None
    reset_pre_hooks: tuple[str, ...] = ()
    reset_custom_hooks: tuple[str, ...] = ()
    reset_after_hooks: tuple[str, ...] = ()
    torque_gpu_numbering: str = "minor"
    torque_max_npus: int | None = None
    torque_max_nics: int | None = None
    torque_qstat: str | None = None

    @property
    def audit(self) -> bool:
        return self.mode == "audit"


def _one_of(*choices: str) -> Check:
    def check(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"must be {' or '.join(map(repr, choices))}, not {value!r}")
        return value

    return check


def _flag(value: Any) -> Any:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, without quotes, not {value!r}")
    return value


def _count(value: Any) -> Any:
    if type(value) is not int or value < 0:
        raise ValueError(f"must be a whole number, 0 or more, not {value!r}")
    return value


def _text(pattern: str, expected: str) -> Check:
    def check(value: Any) -> Any:
        if not (isinstance(value, str) and re.fullmatch(pattern, value.strip(), re.ASCII)):
            raise ValueError(f"has {value!r}, which is not {expected}")
        return value.strip()

    return check


def _list_of(each: Check) -> Check:
    def check(value: Any) -> Any:
        if not isinstance(value, list):
            raise ValueError(f"must be a list in square brackets, not {value!r}")
        return tuple(map(each, value))

    return check


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"must be a table, not {value!r}")
    return value


_words = _text(r"[^\x00-\x1f]+", "a line of text")
_path = _text(r"/[^\x00-\x1f]+", "an absolute path")
_variable = _text(r"[A-Za-z_]\w*", "a variable's name")


def _allow_entry(value: Any) -> Any:
    entry = _text(rf"/[^\x00-\x1f]+|{ALLOW_RULE}", "a path or a rule like 'c 10:229 rw'")(value)
    rule = re.fullmatch(ALLOW_RULE, entry)
    if rule:
        major, minor = rule[2], rule[3]
        if major == "*" and minor != "*":
            raise ValueError(f"has {value!r}, but a minor needs a major")
        if (major != "*" and int(major) >> 12) or (minor != "*" and int(minor) >> 20):
            raise ValueError(f"has {value!r}, but majors end at 4095 and minors at 1048575")
    return entry


def _environment(value: Any) -> Any:
    variables = {}
    for name, content in _table(value).items():
        if isinstance(content, bool) or not isinstance(content, (str, int, float)):
            raise ValueError(f"gives {name} the value {content!r}; put it in quotes")
        if "\0" in str(content):
            raise ValueError(f"gives {name} a NUL character, which no variable can hold")
        variables[_variable(name)] = str(content)
    return variables


def _pci_id(value: Any) -> Any:
    text = _text(r"(?i)[\da-f]{4}:[\da-f]{4}", "a vendor:device id like '10ee:5001'")(value)
    return tuple(int(part, 16) for part in text.split(":"))


def _named_tables(
    value: Any, section: str, keys: dict[str, Check], required: tuple[str, ...]
) -> Iterator[dict[str, Any]]:
    for name, table in _table(value).items():
        # Devices are called NAME0, NAME1, ..., which must not be mistaken for other names.
        if not re.fullmatch(r"[a-z]([a-z\d_-]*[a-z])?", name) or name in ("gpu", "npu", "nic"):
            raise ValueError(
                f"has the name {name!r}; use lower case, end it with a letter, "
                "and leave gpu, npu and nic to cgdev"
            )
        fields = _checked(_table(table), keys, f"{section}.{name}.")
        for key in required:
            if not fields.get(key):
                raise ConfigError(f"{section}.{name}.{key} is missing or empty")
        yield {"name": name, **fields}


def _families(value: Any) -> Any:
    tables = _named_tables(value, "family", FAMILY_KEYS, ("pci", "nodes"))
    return tuple(SiteFamily(**table) for table in tables)


def _adapters(value: Any) -> Any:
    tables = _named_tables(value, "adapter", ADAPTER_KEYS, ("path", "profile"))
    adapters = tuple(SiteAdapter(**table) for table in tables)
    if len({adapter.node for adapter in adapters}) < len(adapters):
        raise ValueError("has two adapters for the same nodes")
    return adapters


KEYS: dict[str, Check] = {
    "policy": _one_of("accelerators", "strict"),
    "mode": _one_of("enforce", "audit"),
    "allow": _list_of(_allow_entry),
    "service_users": _list_of(lambda user: _words(str(user) if type(user) is int else user)),
    "nvidia.visible_devices": _one_of("index", "uuid"),
    "amd.variables": _list_of(_variable),
    "ascend.dcmi_library": _path,
    "ascend.fault_table": _path,
    "rdma.exclusive": _flag,
    "rdma.enable": _flag,
    "rdma.env": _environment,
    "family": _families,
    "adapter": _adapters,
    "expect.gpus": _count,
    "expect.npus": _count,
    "expect.nics": _count,
    "expect.huge_pages": _count,
    "reset.auto": _flag,
    "reset.drain": _one_of("slurm", "torque", "openpbs"),
    "reset.node_name": _text(r"\w[\w.-]*", "a node's name"),
    "reset.pre_hooks": _list_of(_path),
    "reset.custom_hooks": _list_of(_path),
    "reset.after_hooks": _list_of(_path),
    "torque.gpu_numbering": _one_of("minor", "vendor_index"),
    "torque.max_npus": _count,
    "torque.max_nics": _count,
    "torque.qstat": _path,
}
FAMILY_KEYS: dict[str, Check] = {
    "pci": _list_of(_pci_id),
    "nodes": _list_of(_words),
    "shared": _list_of(_path),
    "kind": _one_of("gpu", "npu", "other"),
    "vendor": _words,
    "model": _words,
    "variable": _variable,
    "mounts": _list_of(_path),
    "libraries": _list_of(_path),
}
ADAPTER_KEYS: dict[str, Check] = {
    "path": _path,
    "profile": _path,
    "kind": _one_of("gpu", "npu"),
    "node": _text(r"/dev/[\w/.-]*\{id\}[\w.-]*", "a path in /dev with {id} in its name"),
    "shared": _list_of(_path),
    "variables": _list_of(_variable),
}


def load(path: str | None) -> Config:
    """Read the named file, which must exist, or else the default one, which need not."""
    source = DEFAULT_PATH if path is None else path
    try:
        # A dangling link at the default path means that the site's file is out of reach.
        os.lstat(source)
    except OSError as error:
        if path is None and isinstance(error, FileNotFoundError):
            return Config()
    content = read_trusted(source, "config file")
    try:
        return parse(content)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def read_trusted(path: str, what: str) -> bytes:
    """A file that people edit and that root obeys."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {cause(error)}") from None
    doubt = content and why_untrusted(status)
    if doubt:
        raise ConfigError(f"refusing the {what} {path}: {doubt}")
    return content


def decoded(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise ConfigError("the file is larger than the limit of 1 MiB")
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeError as error:
        raise ConfigError(f"the file is not UTF-8 text ({error}); save it as UTF-8") from None


def parse(content: bytes) -> Config:
    import sys

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        document = tomllib.loads(decoded(content))
    except RecursionError:
        raise ConfigError("the file is nested too deeply") from None
    except ValueError as error:
        raise ConfigError(f"not valid TOML: {error}") from None
    return from_table(document)


def from_table(document: dict[str, Any]) -> Config:
    return Config(**_checked(document, KEYS))


def _checked(table: dict[str, Any], keys: dict[str, Check], prefix: str = "") -> dict[str, Any]:
    sections = {key.partition(".")[0] for key in keys if "." in key}
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if key not in sections:
            flat[key] = value
        elif isinstance(value, dict):
            flat.update({f"{key}.{inner}": content for inner, content in value.items()})
        else:
            raise ConfigError(f"{key} must be a table: write [{key}] on a line of its own")
    fields, faults = {}, []
    for key, value in flat.items():
        if key not in keys:
            faults.append(f"unknown key {prefix + key!r}{_suggestion(key, [*keys, *sections])}")
            continue
        try:
            fields[key.replace(".", "_")] = keys[key](value)
        except ValueError as error:
            faults.append(f"{prefix}{key} {error}")
    if faults:
        raise ConfigError("; ".join(faults))
    return fields


def _suggestion(key: str, known: Iterable[str]) -> str:
    import difflib

    known = list(known)
    leaf = key.rpartition(".")[2]
    # TOML gives a key to the table above it, so a top-level key added at the end goes astray.
    if leaf in known:
        return f" (did you mean the top-level {leaf!r}? It goes above the first [table])"
    near = [name for name in known if name.endswith(f".{leaf}")]
    near += difflib.get_close_matches(key.lower(), known, n=1)
    return f" (did you mean {near[0]!r}?)" if near else ""
