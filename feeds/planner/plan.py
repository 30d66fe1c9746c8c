from feeds.planner.scanning import rows_without_pass

__all__ = ["rows_without_pass"]
