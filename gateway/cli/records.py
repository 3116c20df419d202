"""Records on a terminal. Keys are never cut or wrapped, so that they can be copied."""

from typing import TextIO

from gateway.admin.views import View
from gateway.cli.common import print_pairs
from gateway.config.showing import printable

LIST_HEAD = f"{'STATE':<10} {'STATUS':<6} {'SINCE':<20} {'ID':<32} {'ROUTE':<16} KEY"

_MEANING = {
    "in_flight": "it is running now",
    "unknown": "it may have run: ask the upstream, then resolve or release it",
    "completed": "it ran",
    "released": "its next request runs",
    "unreadable": "it is damaged, or from a newer Oncegate, and may have run",
    "operator": "resolved by an operator",
    "fence": "it ran, says the fence",
    "lookup": "it ran: a look-up found it",
}
_SETTLING = {
    "fence": "it may have run: a gateway that can reach its fence will settle it",
    "lookup": "it may have run: it is looked up when its client retries",
}
_BODY_SHOWN = 4000


def print_line(record: View, *, with_request: bool) -> None:
    request = f"  ({record['method']} {record['path']})" if with_request else ""
    labels = "".join(f"  {name}={value}" for name, value in record["labels"].items())
    start = f"{record['state']:<10} {record['status'] or '-':<6} {record['since'][:19]}Z {record['id']}"
    print(printable(f"{start} {record['route']:<16} {record['key']}{request}{labels}"))


def print_record(record: View, file: TextIO | None = None) -> None:
    meaning = _MEANING[record["settled_by"] or record["state"]]
    if record["state"] == "unknown" and record["settles"]:
        meaning = _SETTLING[record["settles"]]
    fields = {
        "Key": record["key"],
        "State": f"{record['state']} ({meaning})",
        "Original status" if record["original_status"] else "Status": record["status"],
        "Request": f"{record['method']} {record['path']}",
        "Route": record["route"],
        "Caller": record["caller"],
        "Request id": record["request_id"],
        "Attempt": record["attempt"],
        **{f"Label {name}": value for name, value in record["labels"].items()},
        "First seen": record["created"],
        "Since": record["since"],
        "Expires": record["expires"],
        "Id": record["id"],
        "Response": "erased by an operator" if record["erased"] else record.get("response_error"),
    }
    pairs = [(name, value) for name, value in fields.items() if value is not None]
    print_pairs([*pairs, *(("Released", _release(one)) for one in record["history"])], file=file)
    if response := record.get("response"):
        lines = ["", *(f"{name}: {value}" for name, value in response["headers"]), "", *_body(response)]
        print(*map(printable, lines), sep="\n", file=file)
    print(file=file)


def _release(one: View) -> str:
    status = f" with status {one['status']}" if one["status"] else ""
    return f"{one['released']} by the {one['by']}, when request {one['request_id']} was {one['was']}{status}"


def _body(response: View) -> list[str]:
    if not response["stored"]:
        return ["(the response was not kept)"]
    if response["status_only"]:
        return ["(only the status is stored, as under replay: status)"]
    body: str | None = response.get("body", response.get("unzipped_body"))
    if body is None:
        return ["(a binary body; --json gives it in base64)"]
    return body[:_BODY_SHOWN].splitlines() + (["(--json gives the rest)"] if len(body) > _BODY_SHOWN else [])
