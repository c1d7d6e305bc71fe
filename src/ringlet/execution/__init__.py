"""Running a prepared call's plan on its backend, on one device or across ranks."""
