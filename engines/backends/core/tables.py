"""Gives the C core the tables of the formats that look their levels up."""

import functools
from typing import Any

from engines.formats.layouts import level_table
from engines.precision import FORMATS


@functools.cache
def load_tables(library: Any) -> None:
    for number, form in enumerate(FORMATS):
        table = level_table(form)
        if table is not None:
            library.set_table(number, table.nbytes, table)
