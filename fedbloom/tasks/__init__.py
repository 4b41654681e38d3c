"""What is learnt: a `Task`, its batches and metrics. Nothing here knows of Flower."""
