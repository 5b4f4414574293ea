"""Users' tables, and the compact arrays that they become."""
