"""The owners' web portal: HTML pages and a JSON API over the same `Account` operations."""
