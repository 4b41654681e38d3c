"""The run folder: its checkpoint, tables and plots, and the progress shown while it fills."""
