"""Reading and writing tables.

A read has three steps:

1. `sources` opens anything as a `Table` of batches. It uses `files`, `directories` and `formats`,
   and for text `text`, `delimited`, `header` and `fields`.
2. `column_mapping` gives columns their roles, by the patterns in `column_names` and by values.
3. `interactions` streams the main table into `Ratings`. Every other table is loaded whole as a
   `columns.LoadedTable`. Both parse with `id_columns`, `number_parsing` and `time_parsing`.

The imports are lazy, so that the command line starts quickly.
"""

lazy from cuvee.tables.columns import LoadedTable as LoadedTable
lazy from cuvee.tables.columns import read_columns as read_columns
lazy from cuvee.tables.columns import read_table as read_table
lazy from cuvee.tables.compact import save_compact as save_compact
lazy from cuvee.tables.id_lists import ItemFilter as ItemFilter
lazy from cuvee.tables.id_lists import read_ids as read_ids
lazy from cuvee.tables.id_lists import read_item_filter as read_item_filter
lazy from cuvee.tables.messages import escape_unprintable as escape_unprintable
lazy from cuvee.tables.output import check_output as check_output
lazy from cuvee.tables.output import lock_output as lock_output
lazy from cuvee.tables.output import write_atomically as write_atomically
lazy from cuvee.tables.pairs import PairTable as PairTable
lazy from cuvee.tables.pairs import read_pairs as read_pairs
lazy from cuvee.tables.read_options import ReadOptions as ReadOptions
lazy from cuvee.tables.reading import read as read
lazy from cuvee.tables.reading import read_history as read_history
lazy from cuvee.tables.sources import is_table_source as is_table_source
lazy from cuvee.tables.writing import write_csv as write_csv
lazy from cuvee.tables.writing import write_table as write_table
