"""Read records from Parquet, in bounded memory. A record's line is its row number."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from erniekit.data.sources import records
from erniekit.data.sources.records import Record, Unreadable
from erniekit.errors import DataError

#: About this much is decoded at a time.
BATCH_BYTES = 32 << 20
# A dictionary grows through its row group, so only small columns are read as one.
_SMALL_COLUMN_BYTES = 64 << 20
_ROWS_OF_SMALL_COLUMNS, _ROWS_OF_LARGE_COLUMNS = 4096, 16


def parquet_records(file: IO[bytes], name: str) -> Iterator[Record]:
    import pyarrow

    try:
        rows = (row for batch in _batches(file, name) for row in _rows(batch))
        for number, row in enumerate(rows, 1):
            yield Record(number, fault=records.TOO_LARGE) if row is None else Record(number, row)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{name} is not readable Parquet ({error}). Write it again.") from None


def _batches(file: IO[bytes], name: str) -> Iterator[Any]:
    """Yield Arrow batches of about BATCH_BYTES.

    Text stays dictionary-encoded, so that a long cell that every row repeats is held once.
    """
    from pyarrow import parquet

    metadata = parquet.read_metadata(file)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    columns = [list(map(group.column, range(group.num_columns))) for group in groups]
    all_chunks = list(itertools.chain.from_iterable(columns))
    stored = sum(column.total_compressed_size for column in all_chunks)
    records.check_expansion(
        name, stored, sum(column.total_uncompressed_size for column in all_chunks)
    )
    for number, (group, chunks) in enumerate(zip(groups, columns)):
        sizes = [chunk.total_uncompressed_size for chunk in chunks]
        small = [c.path_in_schema for c, size in zip(chunks, sizes) if size <= _SMALL_COLUMN_BYTES]
        max_rows = _ROWS_OF_SMALL_COLUMNS if len(small) == len(chunks) else _ROWS_OF_LARGE_COLUMNS
        count = max(1, min(max_rows, BATCH_BYTES * group.num_rows // max(1, sum(sizes))))
        reader = parquet.ParquetFile(file, metadata=metadata, read_dictionary=small)
        yield from reader.iter_batches(count, [number], use_threads=False)


def _rows(batch: Any) -> Iterator[dict[str, Any] | None]:
    """Yield a batch's rows, and None for one over the limit. Rows are measured before decoding."""
    sizes = sum(map(_sizes, batch.columns), np.zeros(batch.num_rows, np.int64))
    names = batch.schema.names
    too_large = sizes > records.MAX_RECORD_CHARS
    parts = np.cumsum(np.where(too_large, BATCH_BYTES, sizes)) // (BATCH_BYTES // 8)
    cuts = np.flatnonzero((np.diff(parts) > 0) | too_large[:-1]) + 1
    for start, end in itertools.pairwise([0, *cuts.tolist(), batch.num_rows]):
        if too_large[start]:
            yield None
            continue
        cells = [_cells(column[start:end]) for column in batch.columns]
        for row in zip(*cells):
            yield dict(zip(names, row))


def _sizes(array: Any) -> NDArray[np.int64]:
    """Estimate the number of characters in each value of an array."""
    from pyarrow import compute, types

    kind = array.type
    if types.is_dictionary(kind):
        return np.append(_sizes(array.dictionary), 0)[array.indices.cast("int64").fill_null(-1)]
    if types.is_string(kind) or types.is_large_string(kind):
        return compute.utf8_length(array).fill_null(0).to_numpy().astype(np.int64)
    if types.is_binary(kind) or types.is_large_binary(kind):
        return compute.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    if types.is_struct(kind):
        return sum(map(_sizes, array.flatten()), np.ones(len(array), np.int64))
    if hasattr(array, "offsets"):
        return np.diff(np.cumsum(np.append(0, _sizes(array.values) + 1))[array.offsets])
    return np.ones(len(array), np.int64)


def _cells(column: Any) -> list[Any]:
    """Decode a column like `to_pylist` and `without_nulls`, but level by level.

    That is several times as fast.
    """
    from pyarrow import types

    kind = column.type
    if types.is_dictionary(kind):
        return _cells(column.dictionary_decode())
    if types.is_string(kind) or types.is_large_string(kind):
        return column.to_numpy(zero_copy_only=False).tolist()
    if types.is_struct(kind):
        names, rows = [field.name for field in kind], zip(*map(_cells, column.flatten()))
        cells: Any = ({n: item for n, item in zip(names, row) if item is not None} for row in rows)
    elif types.is_list(kind) or types.is_large_list(kind):
        items, lengths = iter(_cells(column.flatten())), column.value_lengths().fill_null(0)
        cells = (list(itertools.islice(items, length)) for length in lengths.to_numpy().tolist())
    else:
        return _values(column)
    are_null = column.is_null().to_numpy(zero_copy_only=False).tolist()
    return [None if is_null else cell for cell, is_null in zip(cells, are_null)]


def _values(column: Any) -> list[Any]:
    """Decode a column with `to_pylist`. A value that Python cannot hold becomes `Unreadable`."""
    try:
        return list(map(without_nulls, column.to_pylist()))
    except (OverflowError, ValueError) as error:  # Such as a date beyond Python's year 9999.
        if len(column) == 1:
            return [Unreadable(f"cannot be read as a {column.type} ({error}). Write it as text.")]
        return [_values(column[row : row + 1])[0] for row in range(len(column))]


def without_nulls(value: Any) -> Any:
    """Drop the nulls with which Arrow gives each object the keys of all other rows."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
