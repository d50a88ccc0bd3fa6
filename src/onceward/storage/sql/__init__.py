"""SQL databases as stores. Importing a module from here loads SQLAlchemy."""
