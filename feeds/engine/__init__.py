"""From a recipe to slabs: planning the tasks, and running them on Ray Data or in this process."""
