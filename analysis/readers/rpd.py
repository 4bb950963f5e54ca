"""rocmProfileData's .rpd databases. Their tables also begin with `rocpd_`, but the schema is another."""

import numpy as np

from ..model import Calls, Category, Ranges, Records, Trace
from .builder import TraceBuilder
from .database import Database, integer, text
from .rocm import kernel_name_ids, operation_categories


def recognises(database: Database) -> bool:
    return {"rocpd_api", "rocpd_op", "rocpd_api_ops", "rocpd_string"} <= database.tables


def read(database: Database) -> Trace:
    builder = TraceBuilder("rpd")
    # An operation names no process: it has that of its call, or else of the file's first call.
    first_process = "(select pid from rocpd_api limit 1)"
    size = "(select size from rocpd_copyapi where api_ptr_id = api.id)" if "rocpd_copyapi" in database.tables else "0"
    operations = database.select(
        "rocpd_op op left join (select op_id, min(api_id) api_id from rocpd_api_ops group by 1) link on op_id = op.id"
        " left join rocpd_api api on api.id = link.api_id",
        process=integer(f"api.pid, {first_process}"),
        start=integer("op.start"),
        end=integer("op.end"),
        device=integer("gpuId"),
        stream=integer("queueId"),
        correlation=integer("api.id"),
        bytes=integer(size),
        description=_string("description_id"),
        operation=_string("opType_id"),
    )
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


def _string(column: str, table: str = "rocpd_string") -> str:
    return text(f"(select string from {table} where {table}.id = {column})")
