"""What a task does with its rows. It knows no Ray."""
