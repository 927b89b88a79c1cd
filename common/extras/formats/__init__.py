"""Data that is not plain JSONL. common/data uses these two names."""

from common.extras.formats.files import read_rows
from common.extras.formats.shapes import ShapedColumns

__all__ = ["ShapedColumns", "read_rows"]
