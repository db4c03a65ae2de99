from kjbert.data.tables.table import Hints as Hints
