"""From a recipe to the tasks of each epoch."""
