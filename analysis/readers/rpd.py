"""rocmProfileData's .rpd databases. Their tables also begin with `rocpd_`, but the schema is another."""

import numpy as np

from ..arrays import Array, sort_order
from ..model import Calls, Category, Ranges, Records, Trace
from .builder import TraceBuilder
from .database import Database, integer, text
from .rocm import kernel_name_ids, operation_categories


def recognises(database: Database) -> bool:
    return {"rocpd_api", "rocpd_op", "rocpd_api_ops", "rocpd_string"} <= database.tables


def read(database: Database) -> Trace:
    builder = TraceBuilder("rpd")
    operations = database.select(
        "rocpd_op",
        id="id",
        start=integer("start"),
        end=integer("end"),
        device=integer("gpuId"),
        stream=integer("queueId"),
        description=_string("description_id"),
        operation=_string("opType_id"),
    )
    operations |= _first_calls(database, operations.pop("id"))
    description, operation = operations.pop("description"), operations.pop("operation")
    category = operation_categories(operation)
    name = np.where((category == Category.KERNEL) & (description != ""), description, operation)
    operations |= {"category": category, "name": kernel_name_ids(builder, name)}
    builder.add(Records, **{key: column[category >= 0] for key, column in operations.items()})

    host = {"process": integer("pid"), "thread": integer("tid"), "start": integer("start")}
    is_range = f"{_string('apiName_id')} = 'UserMarker'"
    calls = database.select("rocpd_api", f"not {is_range}", name=_string("apiName_id"), correlation="id", **host)
    builder.add(Calls, name=builder.name_ids(calls.pop("name")), **calls)
    # Schema 3 keeps arguments, and with them the ranges' text, in a table of their own.
    label = _string("args_id", "rocpd_ustring" if "rocpd_ustring" in database.tables else "rocpd_string")
    ranges = database.select("rocpd_api", f"{is_range} and end != start", name=label, end=integer("end"), **host)
    builder.add(Ranges, name=builder.name_ids(ranges.pop("name")), **ranges)
    return builder.finish()


def _first_calls(database: Database, operation_ids: Array) -> dict[str, Array]:
    """What each operation takes from its call. One without a call has the process of the file's first.

    Joined here, because SQLite may scan all the links for each operation.
    """
    size = "(select size from rocpd_copyapi where api_ptr_id = api.id)" if "rocpd_copyapi" in database.tables else "0"
    links = database.select(
        "rocpd_api_ops cross join rocpd_api api on api.id = api_id",
        operation=integer("op_id"),
        process=integer("pid"),
        correlation=integer("api.id"),
        bytes=integer(size),
    )
    order = sort_order(links["operation"], links["correlation"])
    linked = links.pop("operation")[order]
    row = np.where(np.isin(operation_ids, linked), np.searchsorted(linked, operation_ids), len(order))
    ((first_process,),) = database.rows(f"select {integer('(select pid from rocpd_api limit 1)')}")
    without_call = {"process": first_process, "correlation": 0, "bytes": 0}
    return {key: np.append(column[order], without_call[key])[row] for key, column in links.items()}


def _string(column: str, table: str = "rocpd_string") -> str:
    return text(f"(select string from {table} where {table}.id = {column})")
