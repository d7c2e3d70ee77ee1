"""`opsmith schema`."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opsmith.schema.catalog import Catalog
from opsmith.schema.model import DEFAULT_NAMESPACE, Kind, Schema

Base = Annotated[Path | None, typer.Option(help="The schema file that `op:` entries refer to.")]


def _text(schema: Schema) -> str:
    if schema.name.namespace == DEFAULT_NAMESPACE:
        schema = replace(schema, name=replace(schema.name, namespace=None))
    return str(schema)


def schema(
    file: Path,
    base: Base = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
) -> None:
    """Check a schema file, and list its operators and their generated variants."""
    catalog = Catalog(file, base).checked()
    rows = [
        (group, kind, group.variants[kind])
        for group in catalog.groups
        for kind in Kind
        if kind in group.variants
    ]
    for note in catalog.notes:
        print(f"note: {note}", file=sys.stderr)
    if as_json:
        objects = [
            {"schema": _text(e.schema), "kind": kind, "generated": e.generated, "group": g.label}
            for g, kind, e in rows
        ]
        print(json.dumps(objects, indent=1))
        return
    width = min(32, max([8, *(len(group.label) for group in catalog.groups)]))
    print(f"{'operator':{width}}  {'kind':10}  {'origin':9}  schema")
    for group, kind, entry in rows:
        label = group.label if entry is group.lead else ""
        origin = "generated" if entry.generated else "declared"
        print(f"{label:{width}}  {kind:10}  {origin:9}  {_text(entry.schema)}")
    generated = sum(entry.generated for _, _, entry in rows)
    declared = len(rows) - generated
    print(f"\n{len(catalog.groups)} operators: {declared} declared, {generated} generated")
