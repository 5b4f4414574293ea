"""SQLite and PostgreSQL: URLs, query results as data frames, and replacing a table."""
