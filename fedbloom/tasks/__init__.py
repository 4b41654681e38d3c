"""What is learnt: data, partitions, models and metrics. Nothing here knows of Flower."""
