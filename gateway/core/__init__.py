"""The rules of the product as plain functions and data: no I/O and no clock."""
