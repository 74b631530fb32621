"""What people look at: pictures, plots, tables and progress."""
