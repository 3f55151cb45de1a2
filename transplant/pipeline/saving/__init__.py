"""Writes files, and keeps them only if they pass validation."""
